use std::fs;

use crate::{Page, check_pages};

#[test]
fn every_relative_link_leads_to_what_it_names() {
    check_pages(200, |page| {
        let relative = page.links.iter().filter(|(target, _)| !target.contains("://"));
        let check = |(target, text): &(String, String)| {
            follow(page, target, text).map_err(|why| format!("[{text}]({target}): {why}"))
        };
        relative.map(check).collect()
    });
}

fn follow(page: &Page, target: &str, text: &str) -> Result<(), &'static str> {
    let (file, fragment) = target.split_once('#').unwrap_or((target, ""));
    let path = if file.is_empty() { page.path.clone() } else { page.path.with_file_name(file) };
    let has = |words: &[String]| {
        fs::read_to_string(&path).is_ok_and(|source| words.iter().any(|it| source.contains(it)))
    };
    let is_test = text.matches('_').count() >= 3 && !text.contains([' ', '.']);
    let is_version = text.parse::<u32>().is_ok();
    if !path.exists() {
        Err("there is no such file")
    } else if !fragment.is_empty() && !anchors(&Page::read(&path)).contains(&fragment.into()) {
        Err("there is no such heading")
    } else if is_test && !has(&[format!("fn {text}("), format!("def {text}(")]) {
        Err("there is no such test")
    } else if is_version && !has(&[format!("FORMAT: u32 = {text};"), format!("FORMAT = {text}\n")])
    {
        Err("the format has another version")
    } else {
        Ok(())
    }
}

/// As GitHub makes them, for the first heading of each name.
fn anchors(page: &Page) -> Vec<String> {
    let is_dropped = |letter: char| !letter.is_alphanumeric() && !" -_".contains(letter);
    let anchor = |title: &String| title.to_lowercase().replace(is_dropped, "").replace(' ', "-");
    page.headings.iter().map(anchor).collect()
}
