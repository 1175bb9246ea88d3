//! Commands that are themselves `torchrun`.
//!
//! Such a command is started once in each pod, and reads the job's shape from `PET_*`. A flag
//! that overrides that shape would start the wrong number of workers, so it is refused.

/// A flag that contradicts the job.
#[derive(Debug, PartialEq, thiserror::Error)]
#[error("torchrun's {flag} contradicts the job: {fix}")]
pub struct Conflict {
    flag: String,
    fix: String,
}

const LAUNCHER_MODULES: [&str; 2] = ["torch.distributed.run", "torch.distributed.launch"];
const SWITCHES: [&str; 7] =
    ["standalone", "m", "module", "no-python", "run-path", "use-env", "virtual-local-rank"];
/// With the switches, the flags that matter here. torchrun takes any clear start of a flag's name.
const SHAPE: [&str; 7] = [
    "nnodes",
    "nproc-per-node",
    "node-rank",
    "master-addr",
    "master-port",
    "rdzv-backend",
    "rdzv-endpoint",
];

pub fn is_launcher(command: &[String]) -> bool {
    launcher_arguments(command).is_some()
}

/// One of torchrun's own flags.
pub struct Flag<'a> {
    /// This and the value are parts of the command's own words.
    pub written: &'a str,
    /// In one spelling, with no dashes in front.
    pub name: String,
    pub value: &'a str,
}

impl Flag<'_> {
    /// Whether it says what Shoal tells torchrun itself.
    pub fn is_shape(&self) -> bool {
        SHAPE.contains(&&*self.name) || self.name == "standalone" || self.name.starts_with("rdzv-")
    }
}

pub fn flags(command: &[String]) -> Vec<Flag<'_>> {
    let (mut words, mut flags) =
        (launcher_arguments(command).unwrap_or_default().into_iter(), Vec::new());
    // The first word that is no flag is the script, and the rest are the script's own.
    while let Some(word) = words.next().filter(|word| word.starts_with('-')) {
        let (written, value) = word.split_once('=').map_or((word, None), |(f, v)| (f, Some(v)));
        let name = written.trim_start_matches('-').replace('_', "-");
        let is_long = written.starts_with("--");
        let mut whole = SHAPE.iter().chain(&SWITCHES).filter(|whole| whole.starts_with(&name));
        let name = match (whole.next(), whole.next()) {
            (Some(&whole), None) if is_long => whole.into(),
            _ => name,
        };
        // A short flag's value may follow at once, as in `-t3`.
        let is_apart =
            value.is_none() && !SWITCHES.contains(&&*name) && (is_long || name.len() == 1);
        let value = value.or_else(|| is_apart.then(|| words.next())?).unwrap_or_default();
        flags.push(Flag { written, name, value });
    }
    flags
}

pub fn check(command: &[String], replicas: u32, processes: u32) -> Result<(), Conflict> {
    let flags = flags(command);
    let has_endpoint = flags.iter().any(|flag| flag.name == "rdzv-endpoint");
    for Flag { written: flag, name, value } in flags {
        // The other backends ignore `PET_MASTER_ADDR`, so each pod would wait by itself.
        let meets_elsewhere = match &*name {
            "rdzv-backend" => value != "static" && !has_endpoint,
            name => ["standalone", "node-rank", "master-addr", "rdzv-endpoint"].contains(&name),
        };
        let fix = match &*name {
            _ if value.contains('$') => continue,
            "nnodes" if value.split(':').any(|count| count != replicas.to_string()) => {
                format!("remove it, and set the number of pods with replicas (now {replicas})")
            }
            "nproc-per-node" if value.parse().is_ok_and(|count: u32| count != processes) => {
                format!("remove it, and set processesPerPod to {value} (now {processes})")
            }
            _ if meets_elsewhere && replicas > 1 => {
                format!("remove it, and Shoal will tell torchrun how its {replicas} pods meet")
            }
            _ => continue,
        };
        return Err(Conflict { flag: flag.into(), fix });
    }
    Ok(())
}

/// The words after the launcher, which may stand inside a shell's `-c` text.
fn launcher_arguments(command: &[String]) -> Option<Vec<&str>> {
    let base = |word: &str| word.rsplit('/').next().unwrap_or(word).to_owned();
    let shell =
        command.iter().position(|word| ["sh", "bash", "dash", "zsh"].contains(&&*base(word)));
    let (plain, script) = command.split_at(shell.unwrap_or(command.len()));
    let words: Vec<&str> = (plain.iter().map(String::as_str))
        .chain(
            (script.iter().flat_map(|text| text.lines()))
                .filter(|line| !line.trim_start().starts_with('#'))
                .flat_map(|line| line.split([' ', '\t', ';', '&']))
                .map(|word| word.trim_matches(['"', '\'', '\\']))
                .filter(|word| !word.is_empty()),
        )
        .collect();
    let launches = |at: usize| {
        let before = at.checked_sub(1).map(|before| words[before]);
        // After a Python script or a long option, "torchrun" is only somebody's argument.
        let is_argument = before.is_some_and(|word| word.starts_with("--") && word.len() > 2)
            || (at < plain.len() && words[..at].iter().any(|word| word.ends_with(".py")));
        (base(words[at]) == "torchrun" && !is_argument)
            || (LAUNCHER_MODULES.contains(&words[at]) && before == Some("-m"))
    };
    (0..words.len()).find(|&at| launches(at)).map(|at| words[at + 1..].to_vec())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn words(text: &str) -> Vec<String> {
        text.split('|').map(Into::into).collect()
    }

    #[test]
    fn finds_the_launcher_however_it_is_called() {
        for command in [
            "torchrun|train.py",
            "/opt/venv/bin/torchrun|train.py",
            "uv|run|torchrun|train.py",
            "python|-m|torch.distributed.run|train.py",
            "bash|-c|python prepare.py&&torchrun \\\n  train.py",
        ] {
            assert!(is_launcher(&words(command)), "{command}");
        }
        for command in [
            "python|train.py",
            "python|train.py|torchrun",
            "./train|--launcher|torchrun",
            "python|-c|print('no torchrun here')",
            "sh|-c|# was: torchrun train.py\npython train.py",
        ] {
            assert!(!is_launcher(&words(command)), "{command}");
        }
    }

    #[test]
    fn refuses_flags_that_contradict_the_job() {
        for (command, fix) in [
            ("torchrun|--nproc_per_node=4|a.py", "set processesPerPod to 4"),
            ("torchrun|--tee|3|--nnodes|1:4|a.py", "replicas (now 2)"),
            ("sh|-c|torchrun --standalone a.py", "remove it"),
            ("torchrun|--rdzv_backend=c10d|a.py", "how its 2 pods meet"),
            ("torchrun|--nnode=1|a.py", "replicas (now 2)"),
            ("torchrun|-t3|--nproc_per|4|a.py", "set processesPerPod to 4"),
        ] {
            let error = check(&words(command), 2, 1).unwrap_err().to_string();
            assert!(error.contains(fix), "{error}");
        }
    }

    #[test]
    fn accepts_flags_that_agree_or_belong_to_the_script() {
        for command in [
            "torchrun|--nnodes=2|--nproc-per-node|1|a.py",
            "torchrun|a.py|--nnodes=9",
            "sh|-c|torchrun --node-rank $PET_NODE_RANK a.py",
            "sh|-c|torchrun --rdzv-backend c10d --rdzv-endpoint $MASTER_ADDR:$MASTER_PORT a.py",
        ] {
            assert_eq!(check(&words(command), 2, 1), Ok(()));
        }
        assert_eq!(check(&words("torchrun|--standalone|a.py"), 1, 1), Ok(()));
    }
}
