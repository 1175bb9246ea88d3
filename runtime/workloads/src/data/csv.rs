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
const MISSING: [&str; 7] = ["", "?", "na", "n/a", "#n/a", "nan", "null"];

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
    let mut numbers = Numbers { may_have_commas: separator != b',', ..Numbers::default() };
    // Above the table, a row with no numbers that does not fill it is a title.
    let is_title =
        |row: &StringRecord| !is_data(row) && (row.len() != width || filled(row) * 2 <= width);
    let mut rows =
        records(text, separator).skip_while(|row| row.as_ref().is_ok_and(is_title)).peekable();
    let header = rows
        .next_if(|row| row.as_ref().is_ok_and(|row| is_header(row, label, !wanted.is_empty())))
        .transpose()?;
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
        None => bail!("it has no column {wanted:?}; its columns are {:.200}", names.join(", ")),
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
    let label_names = || LABEL_NAMES.into_iter().chain(label);
    let counted = cells().zip(0..).take_while(|(cell, count)| *cell == count.to_string()).count();
    words.len() == filled(row)
        || (words.len() > 2 && !is_data(row) && !may_have_words)
        || words.iter().any(|word| label_names().any(|name| word.eq_ignore_ascii_case(name)))
        || counted >= filled(row).max(5) - 1
}

fn number(cell: &str) -> Option<f64> {
    cell.replacen(',', ".", 1).parse().ok().filter(|value: &f64| value.is_finite())
}

/// Reads cells, and watches for commas that could be either decimal or between thousands.
#[derive(Default)]
struct Numbers {
    may_have_commas: bool,
    has_points: bool,
    /// The first value with a comma.
    comma: Option<String>,
    /// Some comma can only be a decimal one.
    proven: bool,
}

impl Numbers {
    fn read(&mut self, cell: &str) -> anyhow::Result<f64> {
        ensure!(!cell.is_empty(), "the value is missing");
        let value = match cell.split_once(',') {
            Some((whole, rest)) if self.may_have_commas => {
                self.proven |=
                    rest.len() != 3 || whole.len() > 4 || whole.trim_start_matches('-') == "0";
                self.comma.get_or_insert_with(|| cell.into());
                number(cell)
            }
            _ => cell.parse().or_else(|_| cell.replace('\u{2212}', "-").parse()).ok(),
        };
        self.has_points |= cell.contains('.');
        let value = value.filter(|&value| (value as f32).is_finite());
        value.with_context(|| format!("{:.60} is not a number", format!("{cell:?}")))
    }

    fn check(self) -> anyhow::Result<()> {
        match self.comma {
            Some(cell) if self.has_points || !self.proven => {
                bail!(
                    "the comma in {cell:?} may be decimal or between thousands; write numbers as 1234.5"
                )
            }
            _ => Ok(()),
        }
    }
}
