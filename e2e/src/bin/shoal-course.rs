//! A program on the trainer's session, with loops, a break, and evaluations whose results change
//! its model. Every run of it must print the same result, whatever dies and wherever.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use shoal_collective::training::{Model, Plan, Session, Turn};
use shoal_collective::{Bundle, Error, Op, World};

#[derive(Default)]
struct Number(Mutex<u64>);

impl Number {
    fn get(&self) -> u64 {
        *self.0.lock().unwrap()
    }

    /// The result depends on every call, and on their order.
    fn stir(&self, by: u64) {
        *self.0.lock().unwrap() = self.get().wrapping_mul(1_000_003).wrapping_add(by) % (1 << 61);
    }
}

impl Model for Number {
    fn save(&self) -> Result<Bundle, Error> {
        Ok(Bundle { text: [("number".into(), self.get().to_string())].into(), ..Bundle::default() })
    }

    fn load(&self, state: Bundle) -> Result<(), Error> {
        *self.0.lock().unwrap() = state.text["number"].parse().unwrap();
        Ok(())
    }
}

struct Program {
    world: World,
    session: Session,
    model: Arc<Number>,
    pause: Duration,
}

fn main() -> anyhow::Result<()> {
    let pause = Duration::from_millis(std::env::args().nth(1).map_or(Ok(0), |ms| ms.parse())?);
    let (Some(mut world), model) = (World::init()?, Arc::new(Number::default())) else {
        return Ok(());
    };
    let session = Session::new(&mut world, model.clone())?;
    match (Program { world, session, model, pause }).run() {
        Err(Error::Dismissed) => Ok(()),
        outcome => Ok(outcome?),
    }
}

impl Program {
    fn run(&mut self) -> Result<(), Error> {
        self.evaluate()?;
        for round in 0..4 {
            // A pass's last batch has two samples, so a third rank has none.
            let plan = Plan {
                rows: Some(32),
                batch: 10,
                seed: 1,
                shuffle: true,
                epochs: Some(5),
                steps: None,
            };
            while let Some(is_final) = self.step(&plan)? {
                if is_final && self.session.steps().is_multiple_of(2) {
                    self.evaluate()?;
                }
                if is_final && round == 1 && self.session.steps() == 36 {
                    self.session.leave_loop();
                    break;
                }
            }
            self.evaluate()?;
        }
        self.share_out("once", |program, index, _| {
            if index == 0 {
                program.world.print(format_args!(
                    "result {} after {}",
                    program.model.get(),
                    program.session.steps()
                ));
            }
            0
        })?;
        self.session.finish(&mut self.world)
    }

    /// Whether the program sees a step become final. Nothing at the end of the loop.
    fn step(&mut self, plan: &Plan) -> Result<Option<bool>, Error> {
        let Self { world, session, model, pause } = self;
        let Some(step) = session.next_step(world, plan)? else { return Ok(None) };
        let pieces = plan.pieces(step.done, world.rank() as u64, world.size() as u64, 4);
        let rows =
            pieces.iter().flat_map(|piece| plan.rows_at(step.first, step.done, piece.clone()));
        let (mut sum, is_seen) =
            ([rows.map(|row| (model.get() ^ row) % 1009).sum::<u64>()], !pieces.is_empty());
        std::thread::sleep(*pause);
        let is_final = match world.allreduce(&mut sum, Op::Sum) {
            Err(Error::MembershipChanged(_)) => session.abandon(world, is_seen)?,
            summed => {
                summed?;
                model.stir(sum[0]);
                session.commit(world, is_seen)?
            }
        };
        Ok(Some(is_final && is_seen))
    }

    fn evaluate(&mut self) -> Result<(), Error> {
        let score = self.share_out("evaluate", |program, index, count| {
            std::thread::sleep(program.pause);
            (0..7).skip(index).step_by(count).map(|item| (program.model.get() + item) % 101).sum()
        })?;
        self.model.stir(score);
        Ok(())
    }

    fn share_out(
        &mut self,
        name: &str,
        work: impl Fn(&Self, usize, usize) -> u64,
    ) -> Result<u64, Error> {
        let number = |bytes: &[u8]| bytes.try_into().map_or(0, u64::from_le_bytes);
        loop {
            let share = match self.session.begin_call(&mut self.world, name, false)? {
                Turn::Missed(record) => return Ok(number(&record)),
                Turn::Share { index, count } => work(self, index, count),
            };
            if let Some(shares) = self.session.end_call(&mut self.world, &share.to_le_bytes())? {
                let total: u64 = shares.iter().map(|share| number(share)).sum();
                self.session.close_call(&total.to_le_bytes());
                return Ok(total);
            }
        }
    }
}
