//! CSV as people save it: any usual separator, with or without a header, a title or empty rows.

use anyhow::{Context, anyhow, bail, ensure};
use csv::{ReaderBuilder, StringRecord, Trim};

use unicode_normalization::UnicodeNormalization;

use super::Table;

/// A comma comes late because it may be a decimal comma, and a space last.
const SEPARATORS: [u8; 5] = *b"\t;|, ";
/// Rows from which the separator and the table's width are worked out.
const SAMPLE: usize = 100;
const LABEL_NAMES: [&str; 3] = ["label", "target", "class"];
/// What other programs write for a missing value.
const MISSING: [&str; 12] =
    ["", "?", "na", "n/a", "nan", "null", "#n/a", "#div/0!", "#value!", "#ref!", "#name?", "#num!"];

/// Reads the `wanted` columns in that order or, if none are named, all but the label. With named columns,
/// the label is an id, and is kept as it is written.
pub fn parse<T: Default>(
    bytes: &[u8],
    label: Option<&str>,
    wanted: &[String],
    convert: fn(f64) -> T,
) -> anyhow::Result<Table<T>> {
    let text = str::from_utf8(bytes).context("it is not UTF-8 text; save it as CSV in UTF-8")?;
    let (separator, width) = shape(text).context(
        "it has no rows of two or more columns, between commas, semicolons, tabs, bars or spaces",
    )?;
    let mut numbers = Numbers { separator, ..Numbers::default() };
    // Above the table, a row with no numbers that does not fill it is a title.
    let is_title = |row: &StringRecord| {
        let is_filled = filled(row) * 2 > width || (filled(row) > 1 && names_label(row, label));
        !is_data(row) && (row.len() != width || !is_filled)
    };
    let mut rows = records(text, separator).peekable();
    let title =
        std::iter::from_fn(|| rows.next_if(|row| row.as_ref().is_ok_and(is_title))?.ok()).last();
    let header = rows
        .next_if(|row| row.as_ref().is_ok_and(|row| is_header(row, label, !wanted.is_empty())))
        .transpose()?;
    // R gives its row numbers no name. To pass over such a header would be to guess the label.
    let near_miss = title.filter(|row| filled(row) > 1 && row.len().abs_diff(width) == 1);
    if let Some(row) = header.as_ref().or(near_miss.as_ref()).filter(|row| row.len() != width) {
        let (line, count) = (line_of(row, text), row.len());
        bail!("line {line} has {count} names for {width} columns; name each column once");
    }
    let names: Vec<_> = header.iter().flatten().map(str::to_lowercase).collect();
    // A column with no name is pandas' row number, or follows a separator that ends each line.
    let unnamed = |column: usize| names.get(column).is_some_and(String::is_empty);
    let first = rows.peek().and_then(|row| row.as_ref().ok());
    let trailing = header.is_none() && first.is_some_and(|row| row.get(width - 1) == Some(""));
    let mut columns: Vec<_> =
        (0..width - usize::from(trailing)).filter(|&column| !unnamed(column)).collect();
    let label = label_column(label, &names, &columns)?;
    let named = wanted.iter().map(|name| label_column(Some(name), &names, &columns));
    match named.collect::<anyhow::Result<Vec<_>>>()? {
        named if named.is_empty() => columns.retain(|&column| column != label),
        named => columns = named,
    }
    ensure!(!columns.contains(&label), "column {} is asked for twice; name each column", label + 1);
    ensure!(!columns.is_empty(), "it has no columns but the label");

    let mut table = Table { width: columns.len(), ..Table::default() };
    table.label = header
        .as_ref()
        .map_or_else(|| format!("column {}", label + 1), |header| format!("{:?}", &header[label]));
    table.names = columns.iter().filter_map(|&column| names.get(column).cloned()).collect();
    for row in rows {
        let row = row?;
        let line = || line_of(&row, text);
        ensure!(row.len() == width, "line {} has {} values, not {width}", line(), row.len());
        let place = |column: usize| match &header {
            Some(header) => format!("line {}, column {:?}", line(), &header[column]),
            None => format!("line {}, column {}", line(), column + 1),
        };
        ensure!(
            !trailing || row[width - 1].is_empty(),
            "{} has a value that the first row lacks",
            place(width - 1)
        );
        for &column in &columns {
            // A whole column of words is most likely the label.
            let hint = if table.labels.is_empty() && wanted.is_empty() {
                " (if that is the label, name it with --label)"
            } else {
                ""
            };
            let value = numbers
                .read(&row[column])
                .map_err(|error| anyhow!("{}: {error}{hint}", place(column)));
            table.features.push(convert(value?));
        }
        let text = || row[label].nfkc().collect::<String>().to_lowercase();
        let class = number(&row[label]).map_or_else(text, |value| value.to_string());
        ensure!(!MISSING.contains(&&*class), "{}: the value is missing", place(label));
        table.labels.push(if wanted.is_empty() { class } else { row[label].nfc().collect() });
    }
    ensure!(table.rows() > 0, "it has a header but no rows");
    numbers.check().map(|()| table)
}

fn records(text: &str, separator: u8) -> impl Iterator<Item = csv::Result<StringRecord>> {
    let mut builder = ReaderBuilder::new();
    builder.delimiter(separator).has_headers(false).flexible(true).trim(Trim::All);
    // A run of spaces is one separator.
    let squeeze = move |row: StringRecord| {
        if separator != b' ' {
            return row;
        }
        let mut cells: StringRecord = row.iter().filter(|cell| !cell.is_empty()).collect();
        cells.set_position(row.position().cloned());
        cells
    };
    let rows = builder.from_reader(text.as_bytes()).into_records().map(move |row| row.map(squeeze));
    rows.filter(|row| !row.as_ref().is_ok_and(|row| filled(row) == 0))
}

/// The reader's own count places a row at the empty lines above it.
fn line_of(row: &StringRecord, text: &str) -> usize {
    let start = row.position().map_or(0, |position| position.byte() as usize);
    let rest = text.get(start..).unwrap_or_default().trim_start_matches(['\r', '\n']);
    let above = &text[..text.len() - rest.len()];
    1 + above.matches('\n').count().max(above.matches('\r').count())
}

/// The separator under which most rows agree on a width, and that width.
fn shape(text: &str) -> Option<(u8, usize)> {
    let agreement = |separator: u8| {
        let widths: Vec<_> =
            records(text, separator).take(SAMPLE).flatten().map(|row| row.len()).collect();
        let votes = |width: &usize| widths.iter().filter(|&other| other == width).count();
        let width = widths.iter().copied().max_by_key(votes).filter(|&width| width > 1)?;
        Some((votes(&width) * 2 > widths.len(), separator, width))
    };
    let candidates = SEPARATORS.into_iter().rev().filter_map(agreement);
    candidates.max_by_key(|&(most, ..)| most).map(|(_, separator, width)| (separator, width))
}

/// `wanted` is a name or a number, or several between bars. A name may end in a star.
fn label_column(
    wanted: Option<&str>,
    names: &[String],
    columns: &[usize],
) -> anyhow::Result<usize> {
    let named = |name: &str| names.iter().position(|other| other == name);
    let Some(wanted) = wanted else {
        let usual = LABEL_NAMES.into_iter().find_map(named);
        return usual.or(columns.last().copied()).context("it has no named columns");
    };
    let matching = |choice: &str| match choice.strip_suffix('*') {
        Some(start) => names.iter().position(|name| name.starts_with(start)),
        None => named(choice).or_else(|| choice.parse::<usize>().ok()?.checked_sub(1)),
    };
    let choices = wanted.trim().to_lowercase();
    match named(&choices)
        .or_else(|| choices.split('|').find_map(matching))
        .filter(|column| columns.contains(column))
    {
        Some(column) => Ok(column),
        None if names.is_empty() => {
            bail!("it has no header, so a column must be a number from 1 to {}", columns.len())
        }
        None => {
            let names = Vec::from_iter(names.iter().filter(|name| !name.is_empty()).cloned());
            bail!("it has no column {wanted:?}; its columns are {:.200}", names.join(", "))
        }
    }
}

fn filled(row: &StringRecord) -> usize {
    row.iter().filter(|cell| !cell.is_empty()).count()
}

fn is_data(row: &StringRecord) -> bool {
    row.iter().filter_map(number).count() * 2 >= filled(row).max(2)
}

/// A row with one word beside its label is data with a mistake in it. Names may also be numbers,
/// such as pandas gives to columns that have none.
fn is_header(row: &StringRecord, label: Option<&str>, may_have_words: bool) -> bool {
    let cells = || row.iter().filter(|cell| !cell.is_empty());
    let words: Vec<_> = cells().filter(|cell| number(cell).is_none()).collect();
    let counted = cells().zip(0..).take_while(|(cell, count)| *cell == count.to_string()).count();
    words.len() == filled(row)
        || (words.len() > 2 && !is_data(row) && !may_have_words)
        || names_label(row, label)
        || counted >= filled(row).max(5) - 1
}

fn names_label(row: &StringRecord, label: Option<&str>) -> bool {
    let names = || LABEL_NAMES.into_iter().chain(label);
    let mut words = row.iter().filter(|cell| !cell.is_empty() && number(cell).is_none());
    words.any(|word| names().any(|name| word.eq_ignore_ascii_case(name)))
}

fn number(cell: &str) -> Option<f64> {
    cell.replacen(',', ".", 1).parse().ok().filter(|value: &f64| value.is_finite())
}

/// Reads cells, and watches for commas and points that could be either decimal or between thousands.
#[derive(Default)]
struct Numbers {
    separator: u8,
    comma: Mark,
    point: Mark,
}

#[derive(Default)]
struct Mark {
    /// The first value that has it.
    first: Option<String>,
    /// In some value it can be nothing else.
    is_decimal: bool,
}

impl Mark {
    fn note(&mut self, cell: &str, (whole, rest): (&str, &str)) {
        let digits = whole.trim_start_matches(['-', '+', '\u{2212}']);
        let is_group = rest.len() == 3 && rest.bytes().all(|byte| byte.is_ascii_digit());
        self.is_decimal |= !is_group || !(1..=3).contains(&digits.len()) || digits.starts_with('0');
        self.first.get_or_insert_with(|| cell.into());
    }
}

impl Numbers {
    fn read(&mut self, cell: &str) -> anyhow::Result<f64> {
        ensure!(!cell.is_empty(), "the value is missing");
        let value = match cell.split_once(',') {
            Some(parts) if self.separator != b',' => {
                self.comma.note(cell, parts);
                number(cell)
            }
            _ => cell.parse().or_else(|_| cell.replace('\u{2212}', "-").parse()).ok(),
        };
        cell.split_once('.').into_iter().for_each(|parts| self.point.note(cell, parts));
        let value = value.filter(|&value| (value as f32).is_finite());
        value.with_context(|| format!("{:.60} is not a number", format!("{cell:?}")))
    }

    fn check(self) -> anyhow::Result<()> {
        match (self.comma.first, self.point.first) {
            (Some(cell), point) if point.is_some() || !self.comma.is_decimal => bail!(
                "the comma in {cell:?} may be decimal or between thousands; write numbers as 1234.5"
            ),
            // Semicolons come from the languages that write a thousand as 1.000.
            (_, Some(cell)) if self.separator == b';' && !self.point.is_decimal => bail!(
                "the point in {cell:?} may be decimal or between thousands; write numbers as 1234.5, \
                 with commas between the columns"
            ),
            _ => Ok(()),
        }
    }
}
