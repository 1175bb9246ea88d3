fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=shoal.proto");
    let files = protox::compile(["shoal.proto"], ["."])?;
    tonic_prost_build::configure()
        .btree_map(".")
        .skip_debug([".shoal.v1.Welcome"])
        .build_transport(false)
        .compile_fds(files)?;
    Ok(())
}
