//! What the servers tell the status and the log.

use serde_json::json;
use shoal_collective::World;
use shoal_core::Metrics;

use super::Server;
use crate::messages::Kind;
use crate::rounds::{Round, Stage, some_of};

/// The most clients that the status names.
const NAMED: usize = 20;

impl Server {
    pub(super) fn tell(&self, world: &World, line: &str, metrics: &Metrics) {
        let mut pairs = Vec::new();
        for (name, &value) in metrics {
            // Past the limit on names, they are in the checkpoints only.
            let _ = world.report(name, value);
            pairs.push(format!("{} {value:.4}", name.escape_debug()));
        }
        if world.rank() == 0 {
            world.print(format_args!(
                "{line}{}{}",
                if pairs.is_empty() { "" } else { ": " },
                pairs.join(", ")
            ));
        }
    }

    /// The note has the fields of the CRD's `RoundsStatus`.
    pub(super) fn report(&self, world: &World) {
        let (rounds, ledger, settings) =
            (&self.desk.board.read().rounds, &self.state.ledger, &self.settings);
        let (done, all) = (ledger.iteration(), settings.iterations);
        let (mut late, mut round) = (Vec::new(), "");
        let activity = match &rounds.stage {
            Stage::Busy => return,
            Stage::Seeding(..) => "Waiting for a client that has initial weights".into(),
            Stage::Retraining(..) => {
                format!("Iteration {} of {all}: waiting for the owner's worker", done + 1)
            }
            Stage::Finished(..) => {
                let why = if done < all { ", since another would pass maxEpsilon" } else { "" };
                let owed = Some(some_of(rounds.known.iter())).filter(|names| !names.is_empty());
                late = rounds.known.iter().take(NAMED).collect();
                let owed = owed
                    .map(|names| format!("; {names} did not yet take the final model"))
                    .unwrap_or_default();
                format!(
                    "Finished after {done} iteration{}{why}{owed}",
                    if done == 1 { "" } else { "s" }
                )
            }
            Stage::Attempt(attempt) => {
                let what = if attempt.terms.kind == Kind::Evaluate {
                    "Evaluating iteration"
                } else {
                    "Iteration"
                };
                let absent = rounds
                    .known
                    .iter()
                    .filter(|client| !attempt.has(client) && *client != shoal_core::OWNER);
                let (awaited, progress): (Vec<_>, _) = match attempt.round {
                    Round::Join => (
                        absent.collect(),
                        format!(
                            "{} of {} clients have joined",
                            attempt.done(),
                            attempt.cohort.size
                        ),
                    ),
                    round => (
                        attempt.awaited().collect(),
                        format!(
                            "{} clients have finished the {} round",
                            attempt.done(),
                            round.name()
                        ),
                    ),
                };
                let names =
                    Some(some_of(awaited.iter().copied())).filter(|names| !names.is_empty());
                (late, round) = (awaited.into_iter().take(NAMED).collect(), attempt.round.name());
                let names = names.map(|names| format!("; waiting for {names}")).unwrap_or_default();
                format!("{what} {} of {all}: {progress}{names}", attempt.terms.iteration)
            }
        };
        let failure =
            self.failure.as_ref().map(|(why, _)| format!(". {why:.1000}")).unwrap_or_default();
        let note = json!({
            "iteration": done,
            "failedIterations": ledger.failed,
            "epsilon": settings.privacy.map(|privacy| privacy.epsilon(ledger.spent)),
            "round": round,
            "lateClients": late,
            "clients": rounds.known.len(),
            "updates": ledger.history.last().map_or(0, |last| last.updates),
            "activity": activity + &failure,
        });
        world.reporter().note(note.to_string());
    }
}
