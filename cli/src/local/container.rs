//! The part of a pod template that a process can honour.

use std::collections::HashMap;
use std::time::Duration;

use serde_json::Value;
use shoal_crds::PodTemplate;

pub struct Container {
    command: Vec<String>,
    env: Vec<(String, String)>,
    /// How long a deleted pod has before it is killed.
    pub grace: Duration,
    /// The fields that only a cluster can honour.
    pub ignored: Vec<String>,
}

impl Container {
    pub fn of(template: &PodTemplate) -> Self {
        let (spec, main) = (&template.0["spec"], template.main());
        let others = |object: &Value, prefix: &str, honoured: &[&str]| -> Vec<String> {
            let fields = object.as_object().into_iter().flat_map(|fields| fields.keys());
            fields
                .filter(|field| !honoured.contains(&field.as_str()))
                .map(|field| format!("{prefix}{field}"))
                .collect()
        };
        let mut ignored = others(main, "containers[0].", &["name", "command", "args", "env"]);
        ignored.extend(
            (1..spec["containers"].as_array().map_or(0, Vec::len))
                .map(|at| format!("containers[{at}]")),
        );
        ignored.extend(others(
            spec,
            "",
            &["containers", "restartPolicy", "terminationGracePeriodSeconds"],
        ));
        let mut env = Vec::new();
        for variable in main["env"].as_array().into_iter().flatten() {
            let text = |field: &str| variable[field].as_str().unwrap_or_default().to_owned();
            match variable["valueFrom"] {
                Value::Null => env.push((text("name"), text("value"))),
                _ => ignored.push(format!("the valueFrom of {}", text("name"))),
            }
        }
        let grace =
            Duration::from_secs(spec["terminationGracePeriodSeconds"].as_u64().unwrap_or(30));
        Self { command: template.command(), env, grace, ignored }
    }

    /// The command, with the container's variables added to `env`. References are expanded in both.
    pub fn expand(&self, env: &mut HashMap<String, String>) -> Vec<String> {
        for (name, value) in &self.env {
            env.insert(name.clone(), expand(value, env));
        }
        self.command.iter().map(|word| expand(word, env)).collect()
    }
}

/// Kubernetes' rule: `$(NAME)` becomes the variable's value if there is one, and `$$` becomes `$`.
fn expand(mut text: &str, env: &HashMap<String, String>) -> String {
    let mut expanded = String::new();
    while let Some((before, after)) = text.split_once('$') {
        expanded += before;
        match after.strip_prefix('(').and_then(|rest| rest.split_once(')')) {
            Some((name, rest)) => {
                expanded += &env.get(name).cloned().unwrap_or_else(|| format!("$({name})"));
                text = rest;
            }
            None => {
                expanded.push('$');
                text = after.strip_prefix('$').unwrap_or(after);
            }
        }
    }
    expanded + text
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn expands_references_as_kubernetes_does() {
        let env = HashMap::from([("A".into(), "$(A)1".into())]);
        for (text, expanded) in [
            ("x$(A)y", "x$(A)1y"),
            ("$(B) $A $", "$(B) $A $"),
            ("$$(A) $$$(A) $$", "$(A) $$(A)1 $"),
            ("$(A", "$(A"),
        ] {
            assert_eq!(expand(text, &env), expanded);
        }
    }
}
