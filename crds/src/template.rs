use std::borrow::Cow;

use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

const NEEDS_COMMAND: &str = "the first container needs a command, because Shoal's agent takes the \
    place of an image's entrypoint. With no image, args alone are given to shoal";

/// A pod template, kept as it was written so that pod fields newer than Shoal pass through.
#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
pub struct PodTemplate(pub Value);

impl PodTemplate {
    /// The container that runs the program, and whose exit decides the job.
    pub fn main(&self) -> &Value {
        &self.0["spec"]["containers"][0]
    }

    /// Absent when the program runs in Shoal's own image.
    pub fn image(&self) -> Option<&str> {
        self.main()["image"].as_str().filter(|image| !image.is_empty())
    }

    /// Kubernetes takes them only as a limit, which is a number or text.
    pub fn gpus(&self) -> u32 {
        let limit = &self.main()["resources"]["limits"]["nvidia.com/gpu"];
        limit.as_str().map_or_else(|| limit.to_string(), Into::into).parse().unwrap_or(0)
    }

    /// The program and its arguments.
    pub fn command(&self) -> Vec<String> {
        let words = |field: &str| -> Vec<String> {
            let words = self.main()[field].as_array().into_iter().flatten();
            words.filter_map(Value::as_str).map(Into::into).collect()
        };
        let program = Some(words("command")).filter(|words| !words.is_empty());
        [program.unwrap_or_else(|| vec!["shoal".into()]), words("args")].concat()
    }
}

/// Only what the rules read is declared. A whole pod's schema would also be too large for the
/// annotation that `kubectl apply` keeps.
impl JsonSchema for PodTemplate {
    fn schema_name() -> Cow<'static, str> {
        "PodTemplate".into()
    }

    fn json_schema(_: &mut SchemaGenerator) -> Schema {
        let open = |properties: Value, required: &[&str]| {
            json!({
                "type": "object",
                "x-kubernetes-preserve-unknown-fields": true,
                "properties": properties,
                "required": required,
            })
        };
        let words = json!({"type": "array", "items": {"type": "string"}});
        let container =
            open(json!({"image": {"type": "string"}, "command": words, "args": words}), &[]);
        let given = |field: &str| format!("(has(self[0].{field}) && size(self[0].{field}) > 0)");
        let (image, command, args) = (given("image"), given("command"), given("args"));
        let containers = json!({
            "type": "array",
            "items": container,
            "x-kubernetes-validations": [
                {"rule": "size(self) > 0", "message": "must have at least one container"},
                {
                    "rule": format!("size(self) == 0 || {command} || (!{image} && {args})"),
                    "message": NEEDS_COMMAND,
                },
            ],
        });
        json_schema!({
            "description": "A pod template. Its first container runs the program; with no image, in Shoal's own.",
            "type": "object",
            "x-kubernetes-preserve-unknown-fields": true,
            "properties": {"spec": open(json!({"containers": containers}), &["containers"])},
            "required": ["spec"],
        })
    }
}
