//! Which crate may depend on which. The table of crates in the architecture page is the rule.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;

use anyhow::{Context, ensure};
use serde_json::Value;

use crate::shell::{Run, cargo, root};

const PAGE: &str = "docs/architecture.md";
/// They may use any crate, and only tests may use them.
const TOOLS: [&str; 3] = ["e2e", "fuzz", "xtask"];
/// Its build takes protoc, which those who install the command or the wheel need not have.
const ETCD: &str = "etcd-client";
const WITHOUT_ETCD: [&str; 2] = ["cli", "python"];

/// What each crate depends on. The workspace's own go by their folders' last names, and others by their names.
type Graph = BTreeMap<String, Vec<String>>;

pub fn check() -> anyhow::Result<()> {
    let (built, own) = built()?;
    let mistakes = mistakes(&drawn(&fs::read_to_string(PAGE)?), &built, &own);
    ensure!(mistakes.is_empty(), "{}", mistakes.join("\n"));
    Ok(())
}

fn mistakes(drawn: &Graph, built: &Graph, own: &BTreeSet<String>) -> Vec<String> {
    let mut mistakes = Vec::new();
    for name in own.iter().filter(|name| !TOOLS.contains(&name.as_str())) {
        if !drawn.contains_key(name) {
            mistakes.push(format!("{PAGE} has no row for the crate {name}"));
            continue;
        }
        let allowed = beneath(drawn, name);
        if allowed.contains(name.as_str()) {
            mistakes.push(format!("in {PAGE}, {name} stands on itself"));
        }
        for used in built[name].iter().filter(|it| own.contains(*it) && !allowed.contains(&***it)) {
            mistakes.push(format!("{name} depends on {used}, which is not beneath it in {PAGE}"));
        }
    }
    for name in WITHOUT_ETCD.into_iter().filter(|name| beneath(built, name).contains(ETCD)) {
        mistakes.push(format!("{name} depends on {ETCD}, so installing it would take protoc"));
    }
    mistakes
}

/// All that `top` depends on, directly or not.
fn beneath<'a>(graph: &'a Graph, top: &'a str) -> BTreeSet<&'a str> {
    let (mut found, mut open) = (BTreeSet::new(), vec![top]);
    while let Some(name) = open.pop() {
        let used = graph.get(name).into_iter().flatten().map(String::as_str);
        open.extend(used.filter(|used| found.insert(*used)));
    }
    found
}

fn drawn(page: &str) -> Graph {
    let row = |line: &str| {
        let (folder, rest) = line.strip_prefix("| `")?.split_once('`')?;
        let used = rest.rsplit('|').nth(1)?.split([',', ' ']).filter(|name| !name.is_empty());
        Some((folder.rsplit('/').next()?.into(), used.map(Into::into).collect()))
    };
    page.lines().filter_map(row).collect()
}

/// Without what only tests use, and with the names of the workspace's own crates.
fn built() -> anyhow::Result<(Graph, BTreeSet<String>)> {
    let words = "metadata --locked --format-version 1 --filter-platform host-tuple";
    let metadata: Value = serde_json::from_str(&cargo(words).current_dir(root()).read()?)?;
    let (mut names, mut own) = (BTreeMap::new(), BTreeSet::new());
    for package in items(&metadata["packages"]) {
        let mut name = package["name"].as_str().context("a crate has no name")?;
        if items(&metadata["workspace_members"]).contains(&package["id"]) {
            let folder = package["manifest_path"].as_str().and_then(|it| Path::new(it).parent());
            name =
                folder.and_then(|it| it.file_name()?.to_str()).context("a crate has no folder")?;
            own.insert(name.into());
        }
        names.insert(package["id"].as_str(), name);
    }
    let name = |id: &Value| names[&id.as_str()].to_owned();
    let is_built = |used: &&Value| items(&used["dep_kinds"]).iter().any(|it| it["kind"] != "dev");
    let mut graph = Graph::new();
    for node in items(&metadata["resolve"]["nodes"]) {
        let used = items(&node["deps"]).iter().filter(is_built).map(|used| name(&used["pkg"]));
        graph.entry(name(&node["id"])).or_default().extend(used);
    }
    Ok((graph, own))
}

fn items(list: &Value) -> &[Value] {
    list.as_array().map_or(&[], Vec::as_slice)
}

#[test]
fn a_dependency_upwards_and_a_way_to_etcd_are_named() {
    let drawn = drawn(&fs::read_to_string(root().join(PAGE)).unwrap());
    let (mut built, own) = built().unwrap();
    assert_eq!(mistakes(&drawn, &built, &own), [""; 0]);
    built.get_mut("storage").unwrap().push("member".into());
    built.get_mut("tar").unwrap().push(ETCD.into());
    let found = mistakes(&drawn, &built, &own);
    let starts = ["storage depends on member", "cli depends on etcd", "python depends on etcd"];
    assert_eq!(found.len(), starts.len(), "{found:?}");
    assert!(found.iter().zip(starts).all(|(found, start)| found.starts_with(start)), "{found:?}");
}
