//! Optimisers, a row at a time. Their names and defaults are PyTorch's.
//!
//! No operation is fused or reordered, so every instruction set gives the same bits.

use multiversion::multiversion;
use serde::{Deserialize, Serialize};

const LANES: usize = 8;

#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Serialize)]
#[serde(tag = "name")]
pub enum Optimizer {
    #[serde(rename = "SGD")]
    Sgd {
        momentum: f64,
        nesterov: bool,
        weight_decay: f64,
    },
    Adagrad {
        lr_decay: f64,
        weight_decay: f64,
        initial_accumulator_value: f64,
        eps: f64,
    },
    /// One accumulator for each row, of the mean of its squared gradients.
    RowWiseAdagrad {
        lr_decay: f64,
        weight_decay: f64,
        initial_accumulator_value: f64,
        eps: f64,
    },
    Adam {
        betas: (f64, f64),
        eps: f64,
        weight_decay: f64,
    },
    AdamW {
        betas: (f64, f64),
        eps: f64,
        weight_decay: f64,
    },
    /// PyTorch's `SparseAdam`, which adds `eps` before the bias correction.
    LazyAdam {
        betas: (f64, f64),
        eps: f64,
    },
    /// As in Keras.
    #[serde(rename = "FTRL")]
    Ftrl {
        initial_accumulator_value: f64,
        l1: f64,
        l2: f64,
    },
}

/// An optimiser at one step.
#[derive(Clone, Copy)]
pub struct Update {
    rule: Rule,
    rate: f32,
    /// The gradient gains this much of the weight.
    decay: f32,
}

#[derive(Clone, Copy)]
enum Rule {
    Plain,
    /// The weight moves by `ahead` times the buffer and `direct` times the gradient.
    Momentum {
        momentum: f32,
        ahead: f32,
        direct: f32,
    },
    Adagrad {
        eps: f32,
    },
    RowWise {
        eps: f32,
    },
    Adam {
        betas: [f32; 2],
        rests: [f32; 2],
        correction: f32,
        eps: f32,
        shrink: f32,
    },
    Ftrl {
        l1: f32,
        l2: f32,
    },
    Yogi {
        beta: f32,
        rests: [f32; 2],
        eps: f32,
    },
}

/// How an adaptive optimiser follows the squares of its gradients, with which beta.
#[derive(Clone, Copy)]
pub enum Squares {
    Sum,
    Mean(f64),
    Yogi(f64),
}

impl Optimizer {
    pub const SGD: Self = Self::Sgd { momentum: 0.0, nesterov: false, weight_decay: 0.0 };
    pub const ADAGRAD: Self = Self::Adagrad {
        lr_decay: 0.0,
        weight_decay: 0.0,
        initial_accumulator_value: 0.0,
        eps: 1e-10,
    };
    pub const ADAM: Self = Self::Adam { betas: (0.9, 0.999), eps: 1e-8, weight_decay: 0.0 };

    /// The error names what is out of range.
    pub fn check(self) -> Result<(), &'static str> {
        let (numbers, betas) = match self {
            Self::Sgd { momentum: 0.0, nesterov: true, .. } => {
                return Err("nesterov needs a momentum");
            }
            Self::Sgd { momentum, weight_decay, .. } => (vec![momentum, weight_decay], (0.0, 0.0)),
            Self::Adagrad { lr_decay, weight_decay, initial_accumulator_value: first, eps }
            | Self::RowWiseAdagrad {
                lr_decay,
                weight_decay,
                initial_accumulator_value: first,
                eps,
            } => {
                if (first + eps) as f32 <= 0.0 {
                    return Err("eps or initial_accumulator_value must be above 0");
                }
                (vec![lr_decay, weight_decay, first, eps], (0.0, 0.0))
            }
            Self::Adam { eps, .. } | Self::AdamW { eps, .. } | Self::LazyAdam { eps, .. }
                if eps as f32 <= 0.0 =>
            {
                return Err("eps must be above 0");
            }
            Self::Adam { betas, eps, weight_decay } | Self::AdamW { betas, eps, weight_decay } => {
                (vec![eps, weight_decay], betas)
            }
            Self::LazyAdam { betas, eps } => (vec![eps], betas),
            Self::Ftrl { initial_accumulator_value, l1, l2 } => {
                (vec![initial_accumulator_value, l1, l2], (0.0, 0.0))
            }
        };
        if ![betas.0, betas.1].iter().all(|beta| (0.0..1.0).contains(beta)) {
            return Err("betas must be at least 0 and below 1");
        }
        let are_sound = numbers.iter().all(|number| (0.0..=f32::MAX.into()).contains(number));
        are_sound.then_some(()).ok_or("an optimiser's settings must be finite and not negative")
    }

    /// The numbers of state for a row of `dim` weights.
    pub fn state_len(self, dim: usize) -> usize {
        match self {
            Self::Sgd { momentum: 0.0, .. } => 0,
            Self::Sgd { .. } | Self::Adagrad { .. } => dim,
            Self::RowWiseAdagrad { .. } => 1,
            Self::Adam { .. } | Self::AdamW { .. } | Self::LazyAdam { .. } | Self::Ftrl { .. } => {
                2 * dim
            }
        }
    }

    pub fn start(self, state: &mut [f32]) {
        match self {
            Self::Adagrad { initial_accumulator_value: first, .. }
            | Self::RowWiseAdagrad { initial_accumulator_value: first, .. } => {
                state.fill(first as f32)
            }
            Self::Ftrl { initial_accumulator_value: first, .. } => {
                let (squares, linear) = state.split_at_mut(state.len() / 2);
                squares.fill(first as f32);
                linear.fill(0.0);
            }
            _ => state.fill(0.0),
        }
    }

    /// `step` counts from 1.
    pub fn at(self, step: u64, rate: f64) -> Update {
        let slowed = |lr_decay: f64| rate / (1.0 + step.saturating_sub(1) as f64 * lr_decay);
        let biases =
            |betas: (f64, f64)| (1.0 - power(betas.0, step), (1.0 - power(betas.1, step)).sqrt());
        let adam = |betas: (f64, f64), correction: f64, eps: f64, shrink: f64| Rule::Adam {
            betas: [betas.0 as f32, betas.1 as f32],
            rests: [(1.0 - betas.0) as f32, (1.0 - betas.1) as f32],
            correction: (1.0 / correction) as f32,
            eps: eps as f32,
            shrink: shrink as f32,
        };
        let (rule, rate, decay) = match self {
            Self::Sgd { momentum: 0.0, weight_decay, .. } => (Rule::Plain, rate, weight_decay),
            Self::Sgd { momentum, nesterov, weight_decay } => {
                let (ahead, direct) = if nesterov { (momentum as f32, 1.0) } else { (1.0, 0.0) };
                (Rule::Momentum { momentum: momentum as f32, ahead, direct }, rate, weight_decay)
            }
            Self::Adagrad { lr_decay, weight_decay, eps, .. } => {
                (Rule::Adagrad { eps: eps as f32 }, slowed(lr_decay), weight_decay)
            }
            Self::RowWiseAdagrad { lr_decay, weight_decay, eps, .. } => {
                (Rule::RowWise { eps: eps as f32 }, slowed(lr_decay), weight_decay)
            }
            Self::Adam { betas, eps, weight_decay } => {
                let (first, second) = biases(betas);
                (adam(betas, second, eps, 1.0), rate / first, weight_decay)
            }
            Self::AdamW { betas, eps, weight_decay } => {
                let (first, second) = biases(betas);
                (adam(betas, second, eps, 1.0 - rate * weight_decay), rate / first, 0.0)
            }
            Self::LazyAdam { betas, eps } => {
                let (first, second) = biases(betas);
                (adam(betas, 1.0, eps, 1.0), rate * second / first, 0.0)
            }
            Self::Ftrl { l1, l2, .. } => {
                (Rule::Ftrl { l1: l1 as f32, l2: 2.0 * l2 as f32 }, rate, 0.0)
            }
        };
        Update { rule, rate: rate as f32, decay: decay as f32 }
    }
}

/// The library's differs between machines.
fn power(base: f64, exponent: u64) -> f64 {
    (0..u64::BITS).rev().fold(1.0, |so_far, bit| {
        so_far * so_far * if exponent >> bit & 1 == 1 { base } else { 1.0 }
    })
}

impl Update {
    /// As in Reddi et al.'s "Adaptive Federated Optimization": Adam's state, and no bias correction.
    pub fn adaptive(squares: Squares, beta: f64, eps: f64, rate: f64) -> Self {
        let (kept, rest) = match squares {
            Squares::Sum => (1.0, 1.0),
            Squares::Mean(beta) | Squares::Yogi(beta) => (beta as f32, (1.0 - beta) as f32),
        };
        let (rests, beta, eps) = ([(1.0 - beta) as f32, rest], beta as f32, eps as f32);
        let rule = match squares {
            Squares::Yogi(_) => Rule::Yogi { beta, rests, eps },
            _ => Rule::Adam { betas: [beta, kept], rests, correction: 1.0, eps, shrink: 1.0 },
        };
        Self { rule, rate: rate as f32, decay: 0.0 }
    }

    /// For a GPU's kernel: the rule's number, then the rate, the decay and the rule's own in their order.
    pub fn flat(&self) -> (u32, [f32; 9]) {
        let (number, own) = match self.rule {
            Rule::Plain => (0, vec![]),
            Rule::Momentum { momentum, ahead, direct } => (1, vec![momentum, ahead, direct]),
            Rule::Adagrad { eps } => (2, vec![eps]),
            Rule::RowWise { eps } => (3, vec![eps]),
            Rule::Adam { betas, rests, correction, eps, shrink } => {
                (4, vec![betas[0], betas[1], rests[0], rests[1], correction, eps, shrink])
            }
            Rule::Ftrl { l1, l2 } => (5, vec![l1, l2]),
            Rule::Yogi { .. } => unreachable!("no `Optimizer` gives it"),
        };
        let mut numbers = [self.rate, self.decay].into_iter().chain(own);
        (number, std::array::from_fn(|_| numbers.next().unwrap_or(0.0)))
    }

    /// `state` has [`Optimizer::state_len`] numbers, and `gradient` as many as `weights`.
    #[inline]
    pub fn apply(&self, weights: &mut [f32], state: &mut [f32], gradient: &[f32]) {
        apply(self, weights, state, gradient);
    }
}

#[multiversion(targets("x86_64+avx2"))]
fn apply(update: &Update, weights: &mut [f32], state: &mut [f32], gradient: &[f32]) {
    let Update { rule, rate, decay } = *update;
    match rule {
        Rule::Plain => sweep([weights], gradient, |[w], g| [w - rate * (g + decay * w)]),
        Rule::Momentum { momentum, ahead, direct } => {
            sweep([weights, state], gradient, |[w, b], g| {
                let g = g + decay * w;
                let b = momentum * b + g;
                [w - rate * (direct * g + ahead * b), b]
            })
        }
        Rule::Adagrad { eps } => sweep([weights, state], gradient, |[w, a], g| {
            let g = g + decay * w;
            let a = a + g * g;
            [w - rate * (g / (a.sqrt() + eps)), a]
        }),
        Rule::RowWise { eps } => {
            let mut sums = [0.0; LANES];
            for (weights, gradient) in weights.chunks(LANES).zip(gradient.chunks(LANES)) {
                for ((sum, w), g) in sums.iter_mut().zip(weights).zip(gradient) {
                    *sum += (g + decay * w) * (g + decay * w);
                }
            }
            state[0] += sums.iter().sum::<f32>() / weights.len() as f32;
            let rate = rate / (state[0].sqrt() + eps);
            sweep([weights], gradient, |[w], g| [w - rate * (g + decay * w)]);
        }
        Rule::Adam { betas, rests, correction, eps, shrink } => {
            let (means, squares) = state.split_at_mut(weights.len());
            sweep([weights, means, squares], gradient, |[w, m, v], g| {
                let g = g + decay * w;
                let (m, v) = (betas[0] * m + rests[0] * g, betas[1] * v + rests[1] * g * g);
                [w * shrink - rate * (m / (v.sqrt() * correction + eps)), m, v]
            });
        }
        Rule::Yogi { beta, rests, eps } => {
            let (means, squares) = state.split_at_mut(weights.len());
            sweep([weights, means, squares], gradient, |[w, m, v], g| {
                let sign = f32::from(v > g * g) - f32::from(v < g * g);
                let (m, v) = (beta * m + rests[0] * g, v - rests[1] * g * g * sign);
                [w - rate * (m / (v.sqrt() + eps)), m, v]
            });
        }
        // It divides by the rate, which a warm-up starts at zero.
        Rule::Ftrl { .. } if rate == 0.0 => {}
        Rule::Ftrl { l1, l2 } => {
            let (squares, linear) = state.split_at_mut(weights.len());
            sweep([weights, squares, linear], gradient, |[w, a, z], g| {
                let next = a + g * g;
                let z = z + (g - w * (next.sqrt() - a.sqrt()) / rate);
                let w = (l1.copysign(z) - z) / (next.sqrt() / rate + l2);
                [if z.abs() <= l1 { 0.0 } else { w }, next, z]
            });
        }
    }
}

/// Rows are short, and the compiler's own loops would spend them in their scalar ends.
#[inline(always)]
fn sweep<const N: usize>(
    mut columns: [&mut [f32]; N],
    gradient: &[f32],
    rule: impl Fn([f32; N], f32) -> [f32; N],
) {
    let (blocks, rest) = gradient.as_chunks::<LANES>();
    for (block, gradient) in blocks.iter().enumerate() {
        let mut values: [[f32; LANES]; N] =
            std::array::from_fn(|at| columns[at].as_chunks().0[block]);
        for (lane, &g) in gradient.iter().enumerate() {
            let new = rule(std::array::from_fn(|at| values[at][lane]), g);
            (0..N).for_each(|at| values[at][lane] = new[at]);
        }
        (0..N).for_each(|at| columns[at].as_chunks_mut().0[block] = values[at]);
    }
    for (index, &g) in (blocks.len() * LANES..).zip(rest) {
        let new = rule(std::array::from_fn(|at| columns[at][index]), g);
        (0..N).for_each(|at| columns[at][index] = new[at]);
    }
}
