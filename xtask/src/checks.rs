//! The lints, and the tests in the order of what they need.

use std::path::Path;
use std::process::Command;

use anyhow::ensure;

use crate::shell::{Run, as_user, cargo, command, target};
use crate::{cluster, directions, images, tools};

const TEST: &str = "test --locked --workspace";

pub fn lint() -> anyhow::Result<()> {
    cargo("fmt --all --check").run()?;
    directions::check()?;
    let deny = "--locked --workspace check licenses sources";
    as_user(Command::new(tools::cargo_deny()?)).args(deny.split(' ')).run()?;
    cargo("clippy --locked --workspace --all-targets -- -D warnings").run()?;
    let python = tools::python()?;
    for words in ["ruff check", "ruff format --check", "mypy"] {
        Command::new(&python).arg("-m").args(words.split(' ')).run()?;
    }
    Ok(())
}

/// Each generated file has a test with "is_current" in its name.
pub fn generate() -> anyhow::Result<()> {
    let tests = "--test crd --test reference --test manual --bin shoal-operator is_current";
    cargo(&format!("{TEST} {tests}")).env(xtask::UPDATE, "1").run()
}

pub fn test(skip_nothing: bool) -> anyhow::Result<()> {
    let mut skipped = Vec::new();
    let (python, host) = (tools::python(), cluster::check_host());
    let wheel = || python.iter().try_for_each(|python| tools::install_package(python));
    beside(wheel, || rust_tests(&mut skipped))?;
    let image = || host.iter().try_for_each(|()| images::binaries(&target().join("binaries")));
    match &python {
        Ok(python) => beside(image, || python_tests(python, &mut skipped))?,
        Err(error) => skipped.push(format!("the Python and PyTorch tests: {error:#}")),
    }
    match host {
        Ok(()) => cluster::during(|| scenarios(None))?,
        Err(error) => skipped.push(format!("the cluster scenarios: {error:#}")),
    }
    skipped.iter().for_each(|what| println!("SKIPPED {what}"));
    ensure!(skipped.is_empty() || !skip_nothing, "some tests could not run");
    Ok(())
}

/// Tests often wait, and `build` gets the time that they leave.
fn beside(
    build: impl FnOnce() -> anyhow::Result<()> + Send,
    tests: impl FnOnce() -> anyhow::Result<()>,
) -> anyhow::Result<()> {
    std::thread::scope(|scope| {
        // On Linux this holds for one thread, and for the programs that it starts.
        let building = scope.spawn(|| rustix::process::nice(19).map(|_| build())?);
        tests().and(building.join().expect("it does not panic"))
    })
}

fn rust_tests(skipped: &mut Vec<String>) -> anyhow::Result<()> {
    cargo(TEST).run()?;
    cargo(&format!("{TEST} --test groups -- --ignored")).run()?;
    match tools::debian(&["dataset-fashion-mnist"]) {
        Ok(()) => cargo(&format!("{TEST} --test fashion -- --ignored")).run()?,
        Err(error) => skipped.push(format!("the Fashion-MNIST test: {error:#}")),
    }
    Ok(())
}

fn python_tests(python: &Path, skipped: &mut Vec<String>) -> anyhow::Result<()> {
    let mut pytest = Command::new(python);
    pytest.args(["-m", "pytest", "--quiet"]);
    match tools::weed() {
        Ok(weed) => pytest.env("SHOAL_E2E_WEED", weed),
        Err(error) => {
            skipped.push(format!("the S3 tests: {error:#}"));
            pytest.arg("--ignore=python/tests/test_s3.py")
        }
    };
    pytest.run()?;
    cargo(&format!("{TEST} --test pytorch -- --ignored")).env("SHOAL_E2E_PYTHON", python).run()
}

pub fn scenarios(filter: Option<&str>) -> anyhow::Result<()> {
    tools::debian(&["prometheus", "dataset-fashion-mnist"])?;
    let python = tools::python()?;
    if !Command::new(&python).args(["-c", "import shoal"]).works() {
        tools::install_package(&python)?;
    }
    let run = |words: &str| on_cluster(words)?.env("SHOAL_E2E_PYTHON", &python).run();
    match filter {
        Some(filter) => run(&format!("--test-threads=1 {filter}")),
        None => run("--test-threads=3 --skip alone::").and(run("--test-threads=1 alone::")),
    }
}

pub fn chaos(seed: u64, minutes: u64) -> anyhow::Result<()> {
    cluster::during(|| {
        on_cluster("--nocapture alone::chaos")?
            .env("SHOAL_E2E_CHAOS_SEED", seed.to_string())
            .env("SHOAL_E2E_CHAOS_SECONDS", (60 * minutes).to_string())
            .run()
    })
}

/// Cargo stays outside the cluster's network, and starts the test program inside it.
fn on_cluster(words: &str) -> anyhow::Result<Command> {
    let host = command("rustc --print host-tuple").read()?.to_uppercase().replace('-', "_");
    let mut tests = cargo(&format!("{TEST} --test cluster -- --ignored {words}"));
    tests
        .env(format!("CARGO_TARGET_{host}_RUNNER"), format!("{} exec", cluster::script().display()))
        .env("SHOAL_E2E_POWER", format!("{} node", cluster::script().display()))
        .env("SHOAL_E2E_TORCH_IMAGE", images::PYTHON)
        .env("SHOAL_E2E_BUSYBOX_IMAGE", "busybox:lab");
    Ok(tests)
}
