//! The chart's CRD is the one that the Rust types give.

#[test]
fn the_charts_crd_is_current_and_fits_kubectls_annotation() {
    let crd = shoal_crds::chart_crd();
    xtask::assert_current("charts/shoal/templates/crd.yaml", &crd);
    assert!(crd.len() < 256 << 10);
    assert!(!crd.contains("{{"), "Helm would take that for a template action");
}
