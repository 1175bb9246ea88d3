//! A PyTorchJob's command, as a TrainingJob's.

use anyhow::{Context, ensure};
use serde::Deserialize;
use serde_json::{Value, json};
use shoal_core::torchrun::{self, Flag};

/// Kubeflow puts these in the pod's spec, where `$(NAME)` finds them. Shoal gives them to each process.
const LATE: [&str; 5] = ["RANK)", "WORLD_SIZE)", "MASTER_ADDR)", "MASTER_PORT)", "PET_"];

/// Returns `processesPerPod`, where null leaves it to the GPUs. `specified` is the PyTorchJob's.
pub fn adapt(
    template: &mut Value,
    entrypoint: &[String],
    specified: &Value,
    notes: &mut Vec<String>,
) -> anyhow::Result<Value> {
    let main = &mut template["spec"]["containers"][0];
    let words = |field| {
        Option::<Vec<String>>::deserialize(&main[field])
            .with_context(|| format!("the container's {field} must be a list of text"))
    };
    let (command, args) =
        (words("command")?.filter(|it| !it.is_empty()), words("args")?.unwrap_or_default());
    let command =
        command.unwrap_or_else(|| entrypoint.iter().map(|word| word.replace('$', "$$")).collect());
    ensure!(
        !command.is_empty(),
        "the container has no command, and Shoal's agent takes the place of an image's entrypoint. \
         Give that too, as in: shoal convert FILE -- python train.py"
    );
    let (split, whole) = (command.len(), [command, args].concat());
    // A count that only the pod knows stays with torchrun.
    let is_own = |flag: &Flag<'_>| {
        flag.name == "nproc-per-node" && flag.value.contains('$') && !flag.value.contains("PET_")
    };
    let is_shape = |flag: &Flag<'_>| flag.is_shape() && !is_own(flag);
    let flags: Vec<_> = torchrun::flags(&whole).into_iter().filter(is_shape).collect();
    let [command, args] = [&whole[..split], &whole[split..]]
        .map(|words| Vec::from_iter(words.iter().filter_map(|word| without(word, &flags))));
    (main["command"], main["args"]) =
        (json!(command), json!(Some(args).filter(|it| !it.is_empty())));
    if !flags.is_empty() {
        let written: Vec<_> = flags.iter().map(|flag| flag.written).collect();
        notes.push(format!(
            "took {} out of the command, since Shoal tells torchrun the job's shape",
            written.join(", ")
        ));
    }
    let text = main.to_string();
    for name in LATE.iter().filter(|name| text.contains(&format!("$({name}"))) {
        notes.push(format!("$({name} will not be filled in: only the running program has that variable, so let a shell expand it"));
    }

    let given =
        flags.iter().find(|flag| flag.name == "nproc-per-node" && !flag.value.contains('$'));
    let count = given
        .map(|flag| flag.value)
        .or(specified.as_str())
        .map_or(specified.as_u64(), |text| text.parse().ok());
    if torchrun::is_launcher(&whole) {
        return Ok(json!(count));
    }
    // Kubeflow starts the command once in each pod, however many GPUs that has.
    if count > Some(1) || text.contains("nvidia.com/gpu") {
        notes.push("the command is not torchrun, so it runs once in each pod. If it calls torchrun itself, give that --nproc-per-node".into());
    }
    Ok(1.into())
}

/// A word may be a flag, its value, or a shell's text that has flags in it. Nothing if none of it is left.
fn without(word: &str, flags: &[Flag<'_>]) -> Option<String> {
    let place = |part: &str| {
        part.as_ptr().addr().checked_sub(word.as_ptr().addr()).filter(|&at| at < word.len())
    };
    let mut left = word.to_owned();
    for Flag { written, value, .. } in flags.iter().rev() {
        let ends = [written, value].map(|part| place(part).map(|at| at + part.len()));
        let Some((start, mut end)) =
            place(written).or(place(value)).zip(ends.into_iter().flatten().max())
        else {
            continue;
        };
        // A quote that opens within the flag closes just after it.
        let quotes = word[start..end].matches(['"', '\'']).count();
        end += usize::from(quotes % 2 == 1 && word[end..].starts_with(['"', '\'']));
        left.replace_range(start..end, "");
    }
    (word.is_empty() || !left.is_empty()).then_some(left)
}
