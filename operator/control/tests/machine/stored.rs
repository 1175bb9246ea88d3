use shoal_control::{Outcome, Record};
use shoal_core::Epoch;

/// Every later release must open this file. A new format gets a new one beside it.
const FORMAT_1: &str = include_str!("record-1.json");

#[test]
fn a_record_of_format_1_opens_whole() {
    let record = Record::decode(FORMAT_1.as_bytes()).unwrap();
    assert_eq!(
        (record.orders.membership.epoch, record.ledger.outcome),
        (Epoch(4), Some(Outcome::OutOfRestarts))
    );
    let json = |bytes: &[u8]| serde_json::from_slice::<serde_json::Value>(bytes).unwrap();
    assert_eq!(json(&record.encode()), json(FORMAT_1.as_bytes()));
}

#[test]
fn a_record_of_a_later_format_is_refused_by_name() {
    let error = Record::decode(br#"{"format": 2, "record": []}"#).unwrap_err();
    assert!(error.to_string().contains("format 2"));
}
