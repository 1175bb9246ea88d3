//! Holds the README and `docs/` to the code. `python/tests/test_docs.py` runs their Python.

mod commands;
mod links;
mod manifests;

use std::fs;
use std::path::{Path, PathBuf};

use pulldown_cmark::{CodeBlockKind, Event, Options, Parser, Tag, TagEnd};

#[derive(Default)]
struct Page {
    path: PathBuf,
    /// Fenced blocks, each after its language.
    blocks: Vec<(String, String)>,
    /// Code within sentences and tables.
    spans: Vec<String>,
    headings: Vec<String>,
    /// Targets, each with its text. Images are among them.
    links: Vec<(String, String)>,
}

impl Page {
    fn read(path: &Path) -> Self {
        let (source, mut text) = (fs::read_to_string(path).unwrap(), String::new());
        let mut page = Self { path: path.into(), ..Self::default() };
        // Where in `text` each open element began, with its language or its target.
        let mut open = Vec::new();
        for event in Parser::new_ext(&source, Options::ENABLE_TABLES) {
            match event {
                Event::Start(
                    Tag::CodeBlock(CodeBlockKind::Fenced(label))
                    | Tag::Link { dest_url: label, .. }
                    | Tag::Image { dest_url: label, .. },
                ) => open.push((text.len(), label.into_string())),
                Event::Start(_) => open.push((text.len(), String::new())),
                Event::Text(words) => text += &words,
                Event::Code(code) => {
                    text += &code;
                    page.spans.push(code.into_string());
                }
                Event::End(end) => {
                    let (start, label) = open.pop().unwrap();
                    let inside = text[start..].to_owned();
                    match end {
                        TagEnd::CodeBlock => page.blocks.push((label, inside)),
                        TagEnd::Link | TagEnd::Image => page.links.push((label, inside)),
                        TagEnd::Heading(_) => page.headings.push(inside),
                        _ => {}
                    }
                }
                _ => {}
            }
        }
        page
    }

    fn blocks(&self, language: &str) -> impl Iterator<Item = &str> {
        self.blocks.iter().filter(move |it| it.0 == language).map(|it| it.1.as_str())
    }
}

/// Gives `check` every page, and fails with all the mistakes that it finds. It has a result for each
/// thing that it looks at, and must look at `least` or more, so that a test cannot go blind.
#[track_caller]
fn check_pages(least: usize, check: impl Fn(&Page) -> Vec<Result<(), String>>) {
    let root = xtask::root();
    let files = ["docs", "docs/reference"].map(|folder| fs::read_dir(root.join(folder)).unwrap());
    let files = files.into_iter().flatten().map(|entry| entry.unwrap().path());
    let (mut count, mut mistakes) = (0, Vec::new());
    for path in files.chain([root.join("README.md")]) {
        if path.extension().is_some_and(|it| it == "md") {
            let results = check(&Page::read(&path));
            count += results.len();
            let name = path.strip_prefix(root).unwrap().display();
            let found = results.into_iter().filter_map(Result::err);
            mistakes.extend(found.map(|mistake| format!("{name}: {mistake}")));
        }
    }
    assert!(mistakes.is_empty(), "\n{}", mistakes.join("\n"));
    assert!(count >= least, "only {count} were found");
}
