//! The chart's CRD is the one that the Rust types give.

const PATH: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../charts/shoal/templates/crd.yaml");

#[test]
fn the_charts_crd_is_current_and_fits_kubectls_annotation() {
    let crd = shoal_crds::chart_crd();
    if std::env::var_os("SHOAL_UPDATE").is_some() {
        std::fs::write(PATH, &crd).unwrap();
    }
    assert!(std::fs::read_to_string(PATH).unwrap() == crd, "run `cargo xtask crds`");
    assert!(crd.len() < 256 << 10);
    assert!(!crd.contains("{{"), "Helm would take that for a template action");
}
