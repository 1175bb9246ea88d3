//! A worker that takes up another's course, for `shoal-fuzz`.

use std::sync::Arc;

use shoal_storage::{Bundle, Bytes};

use super::{Model, Plan, Session, Turn};
use crate::{Damage, Error, World};

struct Empty;

impl Model for Empty {
    fn save(&self) -> Result<Bundle, Error> {
        Ok(Bundle::default())
    }

    fn load(&self, _: Bundle) -> Result<(), Error> {
        Ok(())
    }
}

/// The course is from within a program's second loop, and comes from a peer and then from storage.
/// True if the program ran to its end from both.
pub fn late_start() -> impl FnMut(Damage<'_>) -> bool {
    let mut world = World::init().ok().flatten().expect("a lone process has a world");
    let start = |world: &mut World| Session::new(world, Arc::new(Empty)).expect("it has no state");
    let mut first = start(&mut world);
    program(&mut first, &mut world, 4).expect("nothing is in its way");
    let mut valid = Bundle::default();
    first.course.lock().add_to(&mut valid);
    move |damage| {
        [true, false].into_iter().all(|is_live| {
            let mut state = valid.clone();
            for text in state.text.values_mut() {
                *text = String::from_utf8_lossy(&damage(text.as_bytes())).into();
            }
            let state = Bytes::from(state.into_parts().expect("it is whole").concat());
            let mut session = start(&mut world);
            let received = session.receive(&state, is_live);
            received.and_then(|()| program(&mut session, &mut world, u64::MAX)).is_ok()
        })
    }
}

/// Two loops, with a call before each and after each step. It stops at step `last`.
fn program(session: &mut Session, world: &mut World, last: u64) -> Result<(), Error> {
    let plan = Plan { rows: Some(10), batch: 4, seed: 1, shuffle: true, epochs: None, steps: None };
    let call = |session: &mut Session, world: &mut World| {
        if let Turn::Share { .. } = session.begin_call(world, "evaluate", true)? {
            session.end_call(world, b"share")?;
            session.close_call(b"record");
        }
        Ok::<_, Error>(())
    };
    for _ in 0..2 {
        call(session, world)?;
        while let Some(step) = session.next_step(world, &plan)? {
            let most = plan.batch.div_ceil(step.first_size);
            for piece in plan.pieces(step.done, 0, step.first_size, most) {
                assert!(plan.rows_at(step.first, step.done, piece).all(|row| row < 10));
            }
            session.commit(world, true)?;
            if session.steps() == last {
                return Ok(());
            }
            call(session, world)?;
        }
    }
    Ok(())
}
