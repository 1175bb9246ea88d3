//! Random damage. Most of it keeps JSON and protobuf well formed, so that it gets past their readers.

use prost::encoding::{decode_varint, encode_varint};
use rand::RngExt;
use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use serde_json::{Value, json};

/// Between bars.
const WORDS: &str = "|\n|\r|\"|'|,|;|\t| |-|.|: |- |[|{|#|&a |*a|---\n|null|1e999|NaN|0,1,2,3,4|label|\u{feff}|é|\0";

pub fn mutate(valid: &[u8], random: &mut StdRng) -> Vec<u8> {
    let mut bytes = valid.to_vec();
    for _ in 0..[1, 1, 1, 2, 4][random.random_range(0..5)] {
        let formed = random.random_bool(0.8).then(|| match str::from_utf8(&bytes) {
            Ok(text) if !text.contains(|it| it < '\t') => {
                Some(in_json(text, random).unwrap_or_else(|| in_text(text, random)).into())
            }
            _ => in_protobuf(&bytes, random),
        });
        bytes = formed.flatten().unwrap_or_else(|| in_bytes(bytes, random));
    }
    bytes
}

/// Small, or next to a power of two.
fn edge(random: &mut StdRng) -> u64 {
    let power = [0, 2, 7, 8, 16, 24, 31, 32, 32, 40, 63, 64, 64][random.random_range(0..13)];
    1u64.unbounded_shl(power).wrapping_add_signed([-1, -1, 0, 1][random.random_range(0..4)])
}

fn in_bytes(mut bytes: Vec<u8>, random: &mut StdRng) -> Vec<u8> {
    // Headers come first.
    let reach = if random.random() { bytes.len().min(64) } else { bytes.len() };
    let at = random.random_range(0..=reach);
    let span = |start: usize, len: usize| start..bytes.len().min(start + len);
    let (some, edge) = (span(at, random.random_range(1..40)), edge(random));
    let (old, new) = match random.random_range(0..10) {
        0 => (span(at, 1), vec![random.random()]),
        1 => (span(at, 1), vec![bytes.get(at).unwrap_or(&0) ^ 1 << random.random_range(0..8)]),
        2 => (span(at, 1), vec![edge as u8]),
        3 => (span(at / 8 * 8, 8), edge.to_le_bytes().into()),
        4 => (span(at / 4 * 4, 4), (edge as u32).to_le_bytes().into()),
        5 => (span(at / 4 * 4, 4), (edge as u32).to_be_bytes().into()),
        6 => (span(at, 1), varint(edge)),
        7 => (some, Vec::new()),
        8 => (at..at, bytes[some].repeat([1, 300][random.random_range(0..2)])),
        _ => (at..bytes.len(), Vec::new()),
    };
    bytes.splice(old, new);
    bytes
}

/// Changes a line or a word.
fn in_text(text: &str, random: &mut StdRng) -> String {
    let ends: &[char] = if random.random_bool(0.3) { &['\n'] } else { &['\n', ' ', ',', ';'] };
    let mut parts = Vec::from_iter(text.split_inclusive(ends).chain([""]));
    let at = random.random_range(0..parts.len());
    let (body, end) = parts[at].split_at(parts[at].trim_end_matches(ends).len());
    let word = *Vec::from_iter(WORDS.split('|')).choose(random).expect("there are some");
    let new = match random.random_range(0..6) {
        0 => String::new(),
        1 => parts[at].repeat(2),
        2 => parts[random.random_range(0..parts.len())].into(),
        3 => format!("{}{end}", edge(random)),
        4 => format!("{word}{end}"),
        _ => format!("{body}{word}{end}"),
    };
    parts[at] = &new;
    parts.concat()
}

fn in_json(text: &str, random: &mut StdRng) -> Option<String> {
    let mut root =
        serde_json::from_str(text).ok().filter(|it: &Value| it.is_object() || it.is_array())?;
    let mut pointers = Vec::new();
    list(&root, String::new(), &mut pointers);
    let value = root.pointer_mut(pointers.choose(random)?)?;
    let keeps_type = random.random_bool(0.8);
    match value {
        Value::Bool(flag) if keeps_type => *flag ^= true,
        Value::Number(number) if keeps_type && number.is_f64() => {
            *value = [0.0, -1.0, 1e-300, 1e38, 1e308][random.random_range(0..5)].into();
        }
        Value::Number(_) if keeps_type => *value = edge(random).into(),
        Value::String(text) if keeps_type => {
            *text = in_json(text, random).unwrap_or_else(|| in_text(text, random));
        }
        Value::Array(items) if keeps_type && !items.is_empty() => {
            let item = items.remove(random.random_range(0..items.len()));
            items.extend(vec![item; random.random_range(0..3)]);
        }
        Value::Object(fields) if keeps_type && !fields.is_empty() => {
            let name = fields.keys().nth(random.random_range(0..fields.len()))?.clone();
            let field = fields.remove(&name).filter(|_| random.random());
            fields.extend(field.map(|field| (in_text(&name, random), field)));
        }
        _ => {
            *value = json!([null, -1, edge(random), "a", [], {}])[random.random_range(0..6)].take()
        }
    }
    Some(root.to_string())
}

fn list(value: &Value, pointer: String, pointers: &mut Vec<String>) {
    for (name, field) in value.as_object().into_iter().flatten() {
        list(field, format!("{pointer}/{}", name.replace('~', "~0").replace('/', "~1")), pointers);
    }
    for (at, item) in value.as_array().into_iter().flatten().enumerate() {
        list(item, format!("{pointer}/{at}"), pointers);
    }
    pointers.push(pointer);
}

/// Drops, repeats, changes or adds a field. Nothing if the bytes are no message.
fn in_protobuf(mut bytes: &[u8], random: &mut StdRng) -> Option<Vec<u8>> {
    let mut fields = Vec::new();
    while !bytes.is_empty() {
        let (start, key) = (bytes, decode_varint(&mut bytes).ok().filter(|&key| key >= 8)?);
        let len = match key % 8 {
            0 => decode_varint(&mut bytes).map(|_| 0).ok()?,
            1 => 8,
            2 => decode_varint(&mut bytes).ok()? as usize,
            5 => 4,
            _ => return None,
        };
        let body = bytes.split_off(..len)?;
        fields.push((key, body, start[..start.len() - bytes.len()].to_vec()));
    }
    let at = random.random_range(0..fields.len().max(1));
    let (key, body, whole) = fields.get_mut(at)?;
    *whole = match (random.random_range(0..10), *key % 8) {
        (0, _) => Vec::new(),
        (1, _) => whole.repeat([2, 300][random.random_range(0..2)]),
        // A zero is not sent, so its field is not among these.
        (2, _) => {
            [&whole[..], &varint(random.random_range(1..24) << 3), &varint(edge(random))].concat()
        }
        (_, 0) => [varint(*key), varint(edge(random))].concat(),
        (_, 2) => {
            let body = in_protobuf(body, random).unwrap_or_else(|| in_bytes(body.to_vec(), random));
            [varint(*key), varint(body.len() as u64), body].concat()
        }
        _ => [&varint(*key), &edge(random).to_le_bytes()[..body.len()]].concat(),
    };
    Some(fields.into_iter().flat_map(|(.., whole)| whole).collect())
}

fn varint(number: u64) -> Vec<u8> {
    let mut bytes = Vec::new();
    encode_varint(number, &mut bytes);
    bytes
}
