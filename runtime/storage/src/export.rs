//! What `shoal export` makes of a snapshot: files that need no Shoal to read.

use std::collections::BTreeMap;

use bytes::Bytes;

use crate::{Bundle, Error, Snapshot};

/// A bundle's text under this key maps the names of tied tensors to the name that they are kept under.
pub const ALIASES: &str = "shoal.aliases";
/// Each part of a state that is exported, and its file.
const PARTS: [(&str, &str); 2] = [("model", "model.safetensors"), ("state", "extra.safetensors")];

/// Each file's name and its parts. A state without a model is handed over as it is.
pub fn files(snapshot: &Snapshot) -> Result<Vec<(&'static str, Vec<Bytes>)>, Error> {
    let state = snapshot.state()?;
    if state.is_empty() {
        return Ok(Vec::new());
    }
    let Ok(Bundle { text, mut tensors }) = Bundle::parse(state) else {
        return Ok(vec![(Snapshot::STATE[1], vec![state.clone()])]);
    };
    let aliases = text.get(ALIASES).and_then(|text| serde_json::from_str(text).ok());
    for (alias, name) in aliases.unwrap_or(BTreeMap::<String, String>::new()) {
        tensors.extend(tensors.get(&name).cloned().map(|tensor| (alias, tensor)));
    }
    let mut files = Vec::new();
    for (part, file) in PARTS {
        // Hugging Face's loaders look for this.
        let mut bundle =
            Bundle { text: [("format".into(), "pt".into())].into(), ..Bundle::default() };
        for (name, tensor) in &tensors {
            let inner = name.strip_prefix(part).and_then(|rest| rest.strip_prefix('.'));
            if let Some(name) = inner.or((name == part).then_some(part)) {
                bundle.tensors.insert(name.into(), tensor.clone());
            }
        }
        if !bundle.tensors.is_empty() {
            files.push((file, bundle.into_parts()?));
        }
    }
    if files.is_empty() {
        files.push((Snapshot::STATE[0], vec![state.clone()]));
    }
    Ok(files)
}
