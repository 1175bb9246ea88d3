//! From the clients' mean change to the next model.

use std::collections::BTreeMap;

use shoal_storage::{Dtype, Tensor};
use shoal_tensor::{Optimizer, Squares, Update};

use crate::messages::Weighting;
use crate::settings::{Rule, Settings, Strategy};
use crate::state::State;
use crate::weights::{self, CHUNK, Weights, chunks, count, read, span};

impl Settings {
    pub fn weighting(&self) -> Weighting {
        let Strategy { name, q, client_learning_rate, .. } = self.strategy;
        match (self.privacy, name) {
            (Some(it), _) => {
                Weighting::Clipped { norm: it.clip_norm, are_gradients: name == Rule::FedMeta }
            }
            (_, Rule::Fair) => {
                Weighting::Fair { q: q.unwrap_or(1.0), rate: client_learning_rate.unwrap_or(1.0) }
            }
            (_, Rule::FedMeta) => Weighting::Gradients,
            _ if self.strategy.is_robust() => Weighting::Equal,
            _ => Weighting::Samples,
        }
    }

    /// The user's, and what the strategy needs of clients.
    pub fn config(&self) -> BTreeMap<String, String> {
        let (mut config, strategy) = (self.client_config.clone(), self.strategy);
        if strategy.name == Rule::FedProx {
            config.insert("proximal_mu".into(), format!("{:?}", strategy.mu.unwrap_or(0.01)));
        }
        config
    }
}

impl Strategy {
    pub fn is_robust(&self) -> bool {
        matches!(self.name, Rule::Median | Rule::TrimmedMean | Rule::Krum)
    }

    /// How many of `count` updates are left out at each end. Nothing for Krum.
    pub fn cut(&self, count: usize) -> Option<usize> {
        let middle = (count - 1) / 2;
        match self.name {
            Rule::Median => Some(middle),
            Rule::TrimmedMean => {
                Some(((self.trim.unwrap_or(0.1) * count as f64 + 1e-9) as usize).min(middle))
            }
            _ => None,
        }
    }

    fn rate(&self) -> f64 {
        let is_small =
            matches!(self.name, Rule::FedAdam | Rule::FedAdagrad | Rule::FedYogi | Rule::FedMeta);
        self.learning_rate.unwrap_or(if is_small { 0.01 } else { 1.0 })
    }

    /// The kernel, and the first value of each row of its state.
    fn optimizer(&self) -> Option<(Update, Vec<f32>)> {
        let (beta2, tau) = (self.beta2.unwrap_or(0.99), self.tau.unwrap_or(1e-3));
        let (squares, beta1) = match self.name {
            Rule::FedAvgM if self.momentum != Some(0.0) => {
                let momentum = self.momentum.unwrap_or(0.9);
                let sgd = Optimizer::Sgd { momentum, nesterov: false, weight_decay: 0.0 };
                return Some((sgd.at(1, self.rate()), vec![0.0]));
            }
            Rule::FedAdam => (Squares::Mean(beta2), 0.9),
            Rule::FedYogi => (Squares::Yogi(beta2), 0.9),
            Rule::FedAdagrad => (Squares::Sum, 0.0),
            _ => return None,
        };
        let update = Update::adaptive(squares, self.beta1.unwrap_or(beta1), tau, self.rate());
        Some((update, vec![0.0, (tau * tau) as f32]))
    }

    /// `changes` has the mean change of each value, tensor after tensor.
    pub fn apply(&self, state: &State, mut changes: &[f64]) -> State {
        let (optimizer, rule) = (self.optimizer(), format!("{:?}", self.name));
        let mut next = State { ledger: state.ledger.clone(), ..State::default() };
        let mut tensors = BTreeMap::new();
        for (name, old) in &state.model.tensors {
            let (len, is_buffer) = (count(old), state.model.is_buffer(name));
            let own = changes.split_off(..len).expect("there is one for each value");
            let optimizer = optimizer.as_ref().filter(|_| !is_buffer);
            let kept = |key: String, firsts: &[f32]| -> (String, Vec<f32>) {
                let earlier =
                    state.extras.get(&key).filter(|it| it.data.len() == 4 * len * firsts.len());
                let fresh =
                    || firsts.iter().flat_map(|&first| std::iter::repeat_n(first, len)).collect();
                (key, earlier.map_or_else(fresh, |it| bytemuck::pod_collect_to_vec(&it.data)))
            };
            let mut moments = kept(format!("{rule}.{name}"), optimizer.map_or(&[], |it| &it.1));
            // Half types would lose small steps, so what rounding leaves over is kept.
            let is_half = matches!(old.dtype, Dtype::F16 | Dtype::BF16);
            let mut rests = kept(format!("rest.{name}"), if is_half { &[0.0] } else { &[] });
            let (mut data, mut room, mut rounded) =
                (vec![0; old.data.len()], [0.0; CHUNK], [0.0; CHUNK]);
            let rate = if is_buffer { 1.0 } else { self.rate() };
            for chunk in chunks(len) {
                let (values, change) = (read(old, &chunk, &mut room), &own[chunk.clone()]);
                match optimizer {
                    Some((update, _)) => optimise(
                        update,
                        values,
                        change,
                        moments.1.chunks_mut(len).map(|row| &mut row[chunk.clone()]).collect(),
                    ),
                    None => values
                        .iter_mut()
                        .zip(change)
                        .for_each(|(value, change)| *value += rate * change),
                }
                let rests = rests.1.get_mut(chunk.clone()).unwrap_or_default();
                values.iter_mut().zip(&*rests).for_each(|(value, &rest)| *value += f64::from(rest));
                let bytes = &mut data[span(old, &chunk)];
                weights::store(old.dtype, values, bytes);
                weights::load(old.dtype, bytes, &mut rounded[..rests.len()]);
                rests
                    .iter_mut()
                    .zip(values)
                    .zip(&rounded)
                    .for_each(|((rest, exact), rounded)| *rest = (*exact - rounded) as f32);
            }
            tensors.insert(name.clone(), Tensor { data: data.into(), ..old.clone() });
            for (key, values) in
                [moments, rests].into_iter().filter(|(_, values)| !values.is_empty())
            {
                let (shape, data) =
                    (vec![values.len() / len, len], shoal_storage::bytes_of(values));
                next.extras.insert(key, Tensor { dtype: Dtype::F32, shape, data });
            }
        }
        next.model = Weights { tensors, buffers: state.model.buffers.clone() };
        next
    }
}

/// The kernels descend a gradient, which is the opposite of the change.
fn optimise(update: &Update, values: &mut [f64], change: &[f64], mut moments: Vec<&mut [f32]>) {
    let gradient: Vec<_> = change.iter().map(|&change| -change as f32).collect();
    let (mut steps, mut state) = (
        vec![0.0; values.len()],
        moments.iter().flat_map(|row| &**row).copied().collect::<Vec<_>>(),
    );
    update.apply(&mut steps, &mut state, &gradient);
    moments
        .iter_mut()
        .zip(state.chunks(values.len()))
        .for_each(|(row, new)| row.copy_from_slice(new));
    values.iter_mut().zip(steps).for_each(|(value, step)| *value += f64::from(step));
}
