//! Edits to untyped objects. Where a part has the wrong shape it is left as it is.

use serde_json::{Map, Value, json};

/// The value at `path`, which is made null if absent. Nothing if the way leads through a non-object.
pub fn entry<'a>(root: &'a mut Value, path: &[&str]) -> Option<&'a mut Value> {
    path.iter().try_fold(root, |value, &key| {
        if value.is_null() {
            *value = Map::new().into();
        }
        Some(value.as_object_mut()?.entry(key).or_insert(Value::Null))
    })
}

pub fn set(root: &mut Value, path: &[&str], value: impl Into<Value>) {
    if let Some(entry) = entry(root, path) {
        *entry = value.into();
    }
}

pub fn default(root: &mut Value, path: &[&str], value: impl Into<Value>) {
    if let Some(entry) = entry(root, path).filter(|entry| entry.is_null()) {
        *entry = value.into();
    }
}

pub fn prepend(root: &mut Value, path: &[&str], items: impl IntoIterator<Item = Value>) {
    default(root, path, json!([]));
    if let Some(Value::Array(list)) = entry(root, path) {
        list.splice(..0, items);
    }
}
