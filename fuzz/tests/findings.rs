//! Damage that once caused a panic, or was taken for good input.

use prost::Message;
use serde_json::{Value, json};
use shoal_fuzz::Damage;
use shoal_fuzz::targets::{control, stored};
use shoal_proto::Heartbeat;

/// Whether the target accepts its input once `spoil` has had its piece of that `number`, from 0.
fn takes(
    mut target: impl FnMut(Damage<'_>) -> bool,
    number: usize,
    spoil: impl Fn(&[u8]) -> Vec<u8> + Sync,
) -> bool {
    let mut numbers = 0..;
    target(&mut |piece| if numbers.next() == Some(number) { spoil(piece) } else { piece.into() })
}

fn set(pointer: &str, value: Value) -> impl Fn(&[u8]) -> Vec<u8> {
    move |piece| {
        let mut fields: Value = serde_json::from_slice(piece).unwrap();
        *fields.pointer_mut(pointer).unwrap() = value.clone();
        fields.to_string().into()
    }
}

fn replace(old: &str, new: &str) -> impl Fn(&[u8]) -> Vec<u8> {
    move |piece| str::from_utf8(piece).unwrap().replace(old, new).into()
}

#[test]
fn a_catalog_with_no_layers_is_refused() {
    assert!(!takes(stored::tables(), 2, set("/layers", json!([]))));
}

#[test]
fn a_table_under_anothers_key_is_refused() {
    assert!(!takes(stored::tables(), 2, replace("plain", "other")));
}

#[test]
fn a_lookup_cannot_ask_an_unknown_table_for_gigabytes() {
    let words = set("/0/task/Read/1/0/1", json!(1 << 24));
    assert!(!takes(shoal_embedding::fuzzing::conversation(), 1, words));
}

#[test]
fn a_maps_answer_needs_a_whole_time_for_each_job() {
    // It ends with the two jobs' times, after their length.
    for len in [8u64, 15] {
        let shorten = |piece: &[u8]| {
            let (rest, times) = piece.split_at(piece.len() - 24);
            assert_eq!(times[..8], 16u64.to_le_bytes());
            [rest, &len.to_le_bytes(), &times[8..]].concat()
        };
        assert!(!takes(shoal_collective::map::fuzzing::call, 1, shorten));
    }
}

#[test]
fn an_instances_checkpoint_needs_a_scale_for_each_tensor() {
    assert!(!takes(stored::instance(), 0, replace("[1.0,1.0,1.0]", "[1.0]")));
}

#[test]
fn a_models_buffers_are_not_dropped_in_silence() {
    assert!(!takes(stored::model(), 0, replace("0.5", "null")));
}

#[test]
fn a_heartbeat_cannot_bring_a_counter_to_its_end() {
    let spoilers: [(_, fn(&mut Heartbeat)); 4] = [
        (0, |it| it.remembered.as_mut().unwrap().revision = u64::MAX),
        (0, |it| it.remembered.as_mut().unwrap().attempt = u64::MAX),
        (0, |it| it.remembered.as_mut().unwrap().launches = u32::MAX),
        (2, |it| {
            it.report.as_mut().unwrap().workers[0].status.as_mut().unwrap().begun_step = u64::MAX
        }),
    ];
    for (number, spoil) in spoilers {
        assert!(!takes(control::heartbeats, number, |piece| {
            let mut heartbeat = Heartbeat::decode(piece).unwrap();
            spoil(&mut heartbeat);
            heartbeat.encode_to_vec()
        }));
    }
}

#[test]
fn a_course_whose_steps_do_not_add_up_is_refused() {
    let spoilers = [
        ("/1/open/first", 99),
        ("/1/stages/1/of_loop/first", 99),
        ("/1/steps", u64::MAX),
        ("/1/first_size", 0),
    ];
    let mut target = shoal_collective::training::fuzzing::late_start();
    for (pointer, value) in spoilers {
        assert!(!takes(&mut target, 1, set(pointer, json!(value))), "{pointer}");
    }
}

#[test]
fn a_donors_tables_are_checked_like_stored_ones() {
    let mut target = shoal_embedding::fuzzing::ticks();
    assert!(!takes(&mut target, 0, replace(r#""dim":2"#, r#""dim":0"#)));
    assert!(!takes(&mut target, 0, set("/0/mark/tick", json!(u64::MAX))));
}

#[test]
fn a_servers_figures_cannot_overflow_the_jobs() {
    let mut target = shoal_embedding::fuzzing::replies();
    for figure in ["rows", "memory", "disk"] {
        let pointer = format!("/0/Ok/Staged/usage/{figure}");
        assert!(target(&mut |piece| match piece.starts_with(br#"[{"Ok":{"Staged""#) {
            true => set(&pointer, json!(u64::MAX))(piece),
            false => piece.into(),
        }));
    }
}
