//! The real client and server sides of masking, with no network between them.

use std::collections::BTreeSet;

use shoal_transport::Key;

use super::*;
use crate::masking::{self, Member};
use crate::messages::{Encoding, Kind, Weighting};
use crate::settings::Cohort;
use crate::{Issuer, Safeguards};

struct Table {
    attempt: Attempt,
    members: Vec<Member>,
    issuer: Issuer,
    sum: [u64; 3],
    now: u64,
}

impl Table {
    fn joined(size: usize, least: usize, neighbours: Option<usize>) -> Self {
        let terms = Terms {
            attempt: 7,
            iteration: 1,
            kind: Kind::Train,
            model: [0; 32],
            config: <_>::default(),
            weighting: Weighting::Equal,
            encoding: Encoding::Masked(Vec::new()),
        };
        let cohort = Cohort {
            size,
            min_updates: least,
            join_window_seconds: 1,
            update_window_seconds: 1,
            masking_window_seconds: 1,
        };
        let issuer = Issuer { authority: Key::generate(), servers: Key::generate().public() };
        let safeguards = Safeguards { least_updates: least, neighbours };
        let member = |number: usize| {
            Member::new(
                &issuer.enroll(&number.to_string(), "", Some(safeguards)),
                safeguards,
                &terms,
            )
        };
        let members = (0..size).map(member).collect();
        let mut table = Self {
            attempt: Attempt::new(terms, cohort, neighbours, 0),
            members,
            issuer,
            sum: [0; 3],
            now: 0,
        };
        table.round(&[]);
        table
    }

    fn instruction(&self, number: usize) -> Instruction {
        self.attempt.instruction(&number.to_string()).unwrap()
    }

    /// All but the `silent` do their part, and then the window ends.
    fn round(&mut self, silent: &[usize]) -> Option<Outcome> {
        for (number, member) in
            self.members.iter_mut().enumerate().filter(|(it, _)| !silent.contains(it))
        {
            let name = number.to_string();
            let message = match self.attempt.instruction(&name) {
                Some(Instruction::Invite(_)) => Message::Join(Some(member.card.clone().into())),
                Some(Instruction::Roster(all, cards)) => {
                    Message::Shares(member.share(&all, cards, &mut BTreeSet::new()).unwrap())
                }
                Some(Instruction::Work(sealed)) => {
                    let mut words = [1, number as u64, u64::MAX];
                    masking::apply(
                        &member.masks(&sealed).unwrap(),
                        &mut words,
                        &mut Scalars::new(),
                    );
                    assert_ne!(words[0], 1);
                    self.attempt.upload(&name, 7, Some(Scalars::new())).unwrap();
                    assert_eq!(
                        self.attempt.upload(&name, 7, Some(Scalars::new())),
                        Err(Refusal::Repeated)
                    );
                    self.sum = std::array::from_fn(|at| self.sum[at].wrapping_add(words[at]));
                    continue;
                }
                Some(Instruction::Survivors(all)) => Message::Vouch(member.vouch(all).unwrap()),
                Some(Instruction::Unmask(all, vouchers)) => {
                    Message::Reveal(member.reveal(all, &vouchers).unwrap())
                }
                _ => continue,
            };
            self.attempt.hear(&name, 7, message).unwrap();
        }
        self.now += 1000;
        self.attempt.advance(self.now)
    }
}

#[test]
fn the_sum_is_the_survivors_whoever_drops_out_in_each_round() {
    for (size, neighbours) in [(9, None), (30, Some(10))] {
        let mut table = Table::joined(size, 3, neighbours);
        let outcomes = [1, 2, 3, 4].map(|count| table.round(&[0, 1, 2, 3][..count]));
        assert_eq!(outcomes, [None, None, None, Some(Outcome::Summed)]);
        for rank in 0..2 {
            masking::apply(
                &table.attempt.leftover_masks(rank, 2).unwrap(),
                &mut table.sum,
                &mut Scalars::new(),
            );
        }
        let count = size as u64 - 2;
        assert_eq!(table.sum, [count, (2..size as u64).sum(), count.wrapping_neg()]);
    }
}

#[test]
fn too_few_updates_fail_the_attempt_before_any_share_is_asked_for() {
    let mut table = Table::joined(5, 4, None);
    table.round(&[]);
    let Some(Outcome::Failed(why)) = table.round(&[1, 3]) else { panic!() };
    assert_eq!(why, "3 of 5 clients finished the update round, and minUpdates is 4; missing: 1, 3");
}

#[test]
fn a_server_that_swaps_a_key_is_refused() {
    let mut table = Table::joined(4, 3, None);
    let foreign = Issuer { authority: Key::generate(), ..table.issuer.clone() };
    let safeguards = Safeguards { least_updates: 3, neighbours: None };
    let impostor =
        Member::new(&foreign.enroll("3", "", Some(safeguards)), safeguards, &table.attempt.terms)
            .card;
    for (victim, is_whole_card) in [(0, false), (1, true)] {
        let Instruction::Roster(mut all, mut cards) = table.instruction(victim) else { panic!() };
        cards[3].masking = impostor.masking;
        if is_whole_card {
            cards[3] = impostor.clone();
        }
        all[3] = crate::messages::digest(&cards[3]);
        let why = table.members[victim].share(&all, cards, &mut BTreeSet::new()).unwrap_err();
        assert!(why.contains("are not that client's"), "{why}");
    }
}

#[test]
fn a_server_that_asks_for_both_kinds_of_share_or_for_a_small_sum_is_refused() {
    let mut table = Table::joined(6, 4, None);
    table.round(&[]);
    table.round(&[]);
    let (whole, without_5) = (vec![0, 1, 2, 3, 4, 5], vec![0, 1, 2, 3, 4]);
    assert!(table.members[0].vouch(vec![0, 1, 2]).unwrap_err().contains("a sum of 3"));
    // Half hear that client 5 survived, and half that it did not.
    let list = |number: usize| if number < 3 { without_5.clone() } else { whole.clone() };
    let vouchers = (0..6).map(|number| table.members[number].vouch(list(number)).ok()).collect();
    for number in [0, 4] {
        assert!(
            table.members[number]
                .reveal(list(number), &vouchers)
                .unwrap_err()
                .contains("too few neighbours")
        );
    }
    assert!(table.members[0].reveal(whole.clone(), &vouchers).unwrap_err().contains("both kinds"));
}

#[test]
fn a_slow_cohort_is_awaited_and_then_goes_on_without_the_last() {
    let (full, joining) = (Table::joined(3, 3, None).attempt, Message::Join(None));
    let terms = Terms { encoding: Encoding::Floats, ..full.terms };
    let mut attempt =
        Attempt::new(terms, Cohort { size: 144, min_updates: 142, ..full.cohort }, None, 0);
    for number in 0..142 {
        assert_eq!((attempt.advance(number * 9999), attempt.round), (None, Round::Join));
        attempt.hear(&number.to_string(), 7, joining.clone()).unwrap();
    }
    assert_eq!((attempt.advance(9_999_999), attempt.round), (None, Round::Update));
    assert!(matches!(attempt.hear("late", 7, joining), Err(Refusal::Late(_))));
    assert!(matches!(attempt.upload("0", 6, None), Err(Refusal::Late(_))));
}

#[test]
fn a_surplus_or_late_client_is_told_to_return_well_before_the_next_cohort() {
    let full = Table::joined(3, 3, None).attempt;
    let cohort = Cohort { size: 2, min_updates: 1, update_window_seconds: 100, ..full.cohort };
    let mut rounds = Rounds::default();
    let say = |rounds: &mut Rounds, client: &str, what| {
        rounds.apply(Event { client: client.into(), attempt: 7, what })
    };
    let absence = |rounds: &Rounds, client| match rounds.later(client)? {
        Instruction::Later { seconds, .. } => Some(seconds),
        _ => None,
    };
    for (began, seconds) in [(0, 0), (50_000, 20)] {
        let terms = Terms { encoding: Encoding::Floats, ..full.terms.clone() };
        rounds.stage = Stage::Attempt(Attempt::new(terms, cohort, None, 0).into());
        rounds.counted = <_>::default();
        assert_eq!(absence(&rounds, "c"), None);
        ["a", "b"]
            .into_iter()
            .for_each(|it| say(&mut rounds, it, What::Said(Message::Join(None))).unwrap());
        rounds.advance(began);
        rounds.advance(began + 10_000);
        say(&mut rounds, "b", What::Said(Message::Leave)).unwrap();
        assert_eq!(
            ["a", "b", "c"].map(|it| absence(&rounds, it)),
            [None, Some(seconds), Some(seconds)]
        );
        say(&mut rounds, "a", What::Update(Some(Scalars::new()))).unwrap();
        assert!(rounds.advance(began + 50_000).is_some());
    }
}
