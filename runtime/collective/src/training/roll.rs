//! The roll call, which comes before each step and each call. There is no I/O here.
//!
//! After a failure, ranks may be at different places in the program: one has its evaluation's
//! results, one has not, and a newcomer never began it. A *seasoned* rank has run all the program's
//! code so far. Those that are furthest behind go first, while the rest help or wait. A rank that
//! is not seasoned takes the state from where they are, since the code that it missed may have
//! changed that.

use bytemuck::{Pod, Zeroable};

use super::course::{OUTER, Position};

#[derive(Clone, Copy, Debug, PartialEq, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Card {
    pub is_seasoned: u64,
    /// For a rank that is not, that of its copy of the state, with [`NOWHERE`] for none.
    pub position: Position,
    /// Tells apart all that a program can do. [`STEP`] is set for a step, and [`CALL`] for a call.
    pub action: u64,
}

pub(super) const NOWHERE: Position = [0; 3];
pub(super) const STEP: u64 = 1 << 63;
pub(super) const CALL: u64 = 1 << 62;

#[derive(Debug, PartialEq)]
pub(super) enum Decision {
    /// No rank is seasoned, so this one's state becomes the job's.
    Promote(usize),
    /// This rank sends its state to those that are not seasoned and have no copy from its position.
    Copy(usize),
    /// They all have one, and take it up.
    Settle,
    /// This rank acts, with all that show the same card.
    Follow(usize),
}

pub(super) fn decide(cards: &[Card]) -> Decision {
    let ranks = || (0..cards.len()).map(|rank| (rank, &cards[rank]));
    let seasoned = ranks().filter(|(_, card)| card.is_seasoned == 1);
    let Some((leader, Card { position, .. })) =
        seasoned.min_by_key(|(_, card)| (card.position, card.action & STEP == 0))
    else {
        let furthest = ranks().rev().max_by_key(|(_, card)| card.position);
        return Decision::Promote(furthest.map_or(0, |(rank, _)| rank));
    };
    let mut fresh = cards.iter().filter(|card| card.is_seasoned != 1).peekable();
    // A newcomer cannot enter a loop's body halfway, so it waits for the next step.
    if position[2] != OUTER || fresh.peek().is_none() {
        Decision::Follow(leader)
    } else if fresh.any(|card| card.position != *position) {
        Decision::Copy(leader)
    } else {
        Decision::Settle
    }
}

#[test]
fn the_hindmost_seasoned_rank_leads_and_newcomers_join_outside_a_loops_body() {
    let card = |is_seasoned, position, action| Card { is_seasoned, position, action };
    let (stepping, evaluating) = (card(1, [0, 5, OUTER], STEP), card(1, [0, 5, 0], CALL));
    let (newcomer, early_copy) = (card(0, NOWHERE, STEP), card(0, [0, 5, 0], STEP));
    assert_eq!(decide(&[newcomer, stepping, evaluating]), Decision::Follow(2));
    assert_eq!(decide(&[early_copy, stepping]), Decision::Copy(1));
    assert_eq!(decide(&[card(0, [0, 5, OUTER], STEP), stepping]), Decision::Settle);
    assert_eq!(decide(&[card(1, [0, 5, OUTER], 0), stepping]), Decision::Follow(1));
    assert_eq!(decide(&[newcomer, newcomer]), Decision::Promote(0));
    assert_eq!(decide(&[newcomer, early_copy]), Decision::Promote(1));
}
