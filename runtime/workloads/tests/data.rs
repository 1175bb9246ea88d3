use std::io::Write;

use shoal_workloads::data::Table;

const CLEAN: &str = "height,weight,label\n1.5,60,cat\n-2,0.25,dog\n3,1e3,cat\n";

fn read_files(files: &[(&str, &[u8])], label: Option<&str>) -> Result<Table, String> {
    let folder = tempfile::tempdir().unwrap();
    files.iter().for_each(|(name, bytes)| std::fs::write(folder.path().join(name), bytes).unwrap());
    Table::read(&folder.path().join(files[0].0), label).map_err(|error| format!("{error:#}"))
}

fn read(text: &str, label: Option<&str>) -> Result<Table, String> {
    read_files(&[("data.csv", text.as_bytes())], label)
}

fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

#[test]
fn csv_as_people_save_it_gives_the_clean_result() {
    for text in [
        CLEAN.to_owned(),
        CLEAN.replace('\n', "\r\n"),
        CLEAN.replace('\n', "\r"),
        CLEAN.replace(',', "\t"),
        CLEAN.replace(',', " | "),
        CLEAN.replace(',', " "),
        CLEAN.replace(',', "   "),
        CLEAN.replace(',', ";").replace('.', ","),
        CLEAN.replace('\n', ",\n"),
        CLEAN.replace('\n', "\n\n,,\n"),
        CLEAN.to_uppercase(),
        CLEAN.replace("height,weight,label", "x,y,kind").replace('-', "\u{2212}"),
        CLEAN.replacen("cat", "\u{ff43}at", 1),
        CLEAN.replace("cat", "\"Cat\""),
        format!("\u{feff}{CLEAN}"),
        format!("Pets we met\n\n{CLEAN}"),
        format!("Pets we met,,\nExported 2 May,,\n,,\n{CLEAN}"),
        CLEAN.split_once('\n').unwrap().1.to_owned(),
        "Class,height,weight\ncat,1.5,60\ndog,-2,0.25\ncat,3,1000".into(),
        ",height,weight,kind\n0,1.5,60,cat\n1,-2,0.25,dog\n2,3,1000,cat".into(),
        "0,1,label\n1.5,60,cat\n-2,0.25,dog\n3,1000,cat".into(),
    ] {
        let table = read(&text, None).unwrap_or_else(|error| panic!("{text:?}: {error}"));
        assert_eq!(table.features, [1.5, 60.0, -2.0, 0.25, 3.0, 1000.0], "{text:?}");
        assert_eq!(table.labels, ["cat", "dog", "cat"], "{text:?}");
    }
    assert_eq!(read_files(&[("data", &gzip(CLEAN.as_bytes()))], None), read(CLEAN, None));
}

#[test]
fn the_label_is_found_by_name_or_number() {
    for label in ["B ", "2"] {
        let table = read("a,b,c\n1,2.0,3\n4,2,6\n", Some(label)).unwrap();
        assert_eq!(
            (table.features, table.labels),
            (vec![1.0, 3.0, 4.0, 6.0], vec!["2".into(), "2".into()])
        );
    }
    assert_eq!(read("label,a\n#1,5\n#2,6\n", None).unwrap().labels, ["#1", "#2"]);
}

#[test]
fn bad_csv_names_the_line_and_the_cause() {
    for (text, label, expected) in [
        (
            CLEAN.replace("0.25", "heavy"),
            None,
            "line 3, column \"weight\": \"heavy\" is not a number",
        ),
        (
            CLEAN.replace("0.25", "heavy").replace('\n', "\r\n\r\n"),
            None,
            "line 5, column \"weight\"",
        ),
        (CLEAN.replace("0.25", "NaN"), None, "line 3, column \"weight\": \"NaN\" is not a number"),
        (CLEAN.replace("0.25", ""), None, "line 3, column \"weight\": the value is missing"),
        (CLEAN.replace("dog", ""), None, "line 3, column \"label\": the value is missing"),
        (CLEAN.replace("dog", "NA"), None, "line 3, column \"label\": the value is missing"),
        (CLEAN.replace("dog", "#DIV/0!"), None, "line 3, column \"label\": the value is missing"),
        ("kind,x\ncat,1\n".into(), None, "name it with --label"),
        (CLEAN.replace("0.25,", ""), None, "line 3 has 2 values, not 3"),
        ("1,2\n1,2,3\n4,5,6\n7,8,9\n".into(), None, "line 1 has 2 values, not 3"),
        ("1,x,cat\n4,5,dog\n7,8,cat\n".into(), None, "line 1, column 2: \"x\" is not a number"),
        ("a;b\n1,234;x\n2,500;y\n".into(), None, "\"1,234\" may be decimal or between thousands"),
        (CLEAN.into(), Some("kind"), "no column \"kind\"; its columns are height, weight, label"),
        ("a,b\n".into(), None, "a header but no rows"),
        (String::new(), None, "no rows of two or more columns"),
    ] {
        let error = read(&text, label).expect_err(&text);
        assert!(error.contains("data.csv") && error.contains(expected), "{text:?}: {error}");
    }
    assert!(read_files(&[("a", b"\xff\xfea\0,\0b\0")], None).unwrap_err().contains("UTF-8"));
    assert!(read_files(&[("a", &gzip(CLEAN.as_bytes())[..30])], None).is_err());
}

#[test]
fn a_header_that_misses_the_rows_width_is_neither_used_nor_dropped() {
    for (text, expected) in [
        ("0,1,2,3,4\n1,2,3,4,5,a\n6,7,8,9,0,b\n", "line 1 has 5 names for 6 columns"),
        ("0,1,2,label\n1,2,a\n6,7,b\n", "line 1 has 4 names for 3 columns"),
        ("\"label\" \"x\"\n\"1\" 0 5\n\"2\" 1 6\n", "line 1 has 2 names for 3 columns"),
    ] {
        let error = read(text, None).expect_err(text);
        assert!(error.contains(expected), "{error}");
    }
    let sparse = read(";class;a;\n0;7;1;\n1;8;2;\n", None).unwrap();
    assert_eq!((sparse.features, sparse.labels), (vec![1.0, 2.0], vec!["7".into(), "8".into()]));
}

#[test]
fn a_point_that_may_be_between_thousands_is_not_guessed_at() {
    let error = read("a;label\n3.386;x\n912;y\n", None).unwrap_err();
    assert!(
        error.contains("the point in \"3.386\" may be decimal or between thousands"),
        "{error}"
    );
    assert_eq!(read("a;label\n3.386;x\n0.912;y\n", None).unwrap().features, [3.386, 0.912]);
    assert_eq!(read("a,label\n3.386,x\n912,y\n", None).unwrap().features, [3.386, 912.0]);
}

const IMAGES: &[u8] = b"\0\0\x08\x03\0\0\0\x02\0\0\0\x01\0\0\0\x03\x01\x02\x03\x04\x05\xff";
const LABELS: &[u8] = b"\0\0\x08\x01\0\0\0\x02\x07\x09";

#[test]
fn idx_finds_its_labels_by_name() {
    let table =
        read_files(&[("t-images-idx3.gz", &gzip(IMAGES)), ("t-labels-idx1.gz", LABELS)], None)
            .unwrap();
    assert_eq!(
        (table.row(1), &table.labels[..]),
        (&[4.0, 5.0, 255.0][..], &["7".into(), "9".into()][..])
    );
}

#[test]
fn bad_idx_is_refused_before_anything_is_allocated_for_it() {
    let huge = [b"\0\0\x08\x04".as_slice(), &[0xff; 16]].concat();
    for (images, labels, expected) in [
        (&IMAGES[..20], LABELS, "does not fit its shape, [2, 1, 3]"),
        (&IMAGES[..9], LABELS, "header is cut short"),
        (&huge, LABELS, "does not fit its shape"),
        (b"\0\0\x08\x01\0\0\0\0", LABELS, "no values"),
        (IMAGES, b"\0\0\x08\x01\0\0\0\x01\x07", "it has 2 rows, but"),
        (IMAGES, b"7,9", "not an IDX file"),
    ] {
        let error = read_files(&[("images", images), ("labels", labels)], None).unwrap_err();
        assert!(error.contains(expected), "{error}");
    }
}

#[test]
fn the_digits_are_whole_and_every_fifth_is_held_out() {
    let digits = Table::digits();
    let fifth = digits.row(4).to_vec();
    let (train, test) = digits.hold_out();
    assert_eq!((train.rows(), test.rows(), test.width, test.row(0)), (1438, 359, 64, &fifth[..]));
}
