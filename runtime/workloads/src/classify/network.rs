//! One hidden layer of ReLUs under a softmax, trained with Adam.
//!
//! Each layer's input ends in a constant 1, so its last row of weights is its bias.

use ndarray::linalg::general_mat_mul;
use ndarray::{Array2, ArrayView2, ArrayViewMut2, Zip, s};
use rand::rngs::ChaCha8Rng;
use rand::{RngExt, SeedableRng};
use shoal_collective::{Bundle, Bytes, Error, StoredType, Tensor};

use super::samples::Samples;

/// Rows evaluated at once.
const CHUNK: usize = 512;

pub struct Network {
    shapes: [(usize, usize); 2],
    /// The parameters, then Adam's first moments, then its second.
    state: Vec<f32>,
}

impl Network {
    pub fn new(inputs: usize, hidden: usize, classes: usize, seed: u64) -> Self {
        let shapes = [(inputs + 1, hidden), (hidden + 1, classes)];
        let (mut random, mut state) = (ChaCha8Rng::seed_from_u64(seed), Vec::new());
        for (rows, columns) in shapes {
            let bound = (rows as f32).sqrt().recip();
            state.extend((0..rows * columns).map(|_| random.random_range(-bound..bound)));
        }
        state.resize(3 * state.len(), 0.0);
        Self { shapes, state }
    }

    pub fn parameters(&self) -> usize {
        self.state.len() / 3
    }

    /// Each layer's shape and weights.
    pub fn layers(&mut self) -> [(Vec<usize>, &mut [f32]); 2] {
        let mut rest = &mut self.state[..];
        self.shapes.map(|(rows, columns)| {
            (vec![rows, columns], rest.split_off_mut(..rows * columns).unwrap_or_default())
        })
    }

    pub fn state(&self) -> &[u8] {
        bytemuck::cast_slice(&self.state)
    }

    /// What makes the state a safetensors file when it goes before it.
    pub fn header(&self) -> Result<Bytes, Error> {
        let [first, second] = self.shapes.map(|(rows, columns)| vec![rows, columns]);
        let parts =
            [("model.0", first), ("model.1", second), ("optimizer", vec![2, self.parameters()])];
        let tensor = |(name, shape): (&str, Vec<usize>)| {
            let data = vec![0; 4 * shape.iter().product::<usize>()].into();
            (name.into(), Tensor { dtype: StoredType::F32, shape, data })
        };
        let bundle = Bundle { tensors: parts.map(tensor).into(), ..Bundle::default() };
        Ok(bundle.into_parts()?.swap_remove(0))
    }

    pub fn load(&mut self, file: &[u8]) -> Result<(), Error> {
        let state = file
            .strip_prefix(&self.header()?[..])
            .filter(|state| state.len() == self.state().len());
        let state = state.ok_or_else(|| {
            Error::Invalid(
                "the checkpoint is of another network: its data or --hidden differ".into(),
            )
        })?;
        bytemuck::cast_slice_mut(&mut self.state).copy_from_slice(state);
        Ok(())
    }

    /// Returns the summed loss of `rows`, and leaves its gradient in `gradient`.
    pub fn gradient(&self, samples: &Samples, rows: &[usize], gradient: &mut [f32]) -> f32 {
        let [inputs, hidden, mut errors] = self.forward(samples, rows);
        let mut loss = 0.0;
        for (mut scores, &row) in errors.rows_mut().into_iter().zip(rows) {
            let (target, top) =
                (samples.targets[row], scores.fold(f32::MIN, |top, &score| top.max(score)));
            loss += top - scores[target];
            scores.mapv_inplace(|score| (score - top).exp());
            let total = scores.sum();
            loss += total.ln();
            scores /= total;
            scores[target] -= 1.0;
        }
        let mut back = errors.dot(&self.weights(1).slice(s![..-1, ..]).t());
        Zip::from(&mut back)
            .and(hidden.slice(s![.., ..-1]))
            .for_each(|back, &unit| *back *= f32::from(unit > 0.0));
        let (first, second) = gradient.split_at_mut(self.weights(0).len());
        for (shape, into, input, error) in
            [(self.shapes[0], first, inputs, back), (self.shapes[1], second, hidden, errors)]
        {
            let mut into = ArrayViewMut2::from_shape(shape, into).expect("one value a parameter");
            general_mat_mul(1.0, &input.t(), &error, 0.0, &mut into);
        }
        loss
    }

    /// Takes Adam's `step`th step, from a gradient summed over `rows` rows.
    pub fn update(&mut self, gradient: &[f32], rows: usize, rate: f32, step: usize) {
        const BETAS: [f32; 2] = [0.9, 0.999];
        let [unbias_first, unbias_second] =
            BETAS.map(|beta| (1.0 - beta.powf(step as f32)).recip());
        let (parameters, moments) = self.state.split_at_mut(gradient.len());
        let (firsts, seconds) = moments.split_at_mut(gradient.len());
        // A moment left to decay would become subnormal, which slows the processor down.
        let settle = |moment: f32| if moment.abs() < 1e-30 { 0.0 } else { moment };
        for (((parameter, first), second), sum) in
            parameters.iter_mut().zip(firsts).zip(seconds).zip(gradient)
        {
            let mean = sum / rows as f32;
            *first = settle(BETAS[0] * *first + (1.0 - BETAS[0]) * mean);
            *second = settle(BETAS[1] * *second + (1.0 - BETAS[1]) * mean * mean);
            *parameter -= rate * *first * unbias_first / ((*second * unbias_second).sqrt() + 1e-8);
        }
    }

    /// How many of `rows` it classifies correctly.
    pub fn correct(&self, samples: &Samples, rows: &[usize]) -> u64 {
        let mut correct = 0;
        for rows in rows.chunks(CHUNK) {
            let [.., scores] = self.forward(samples, rows);
            for (scores, &row) in scores.rows().into_iter().zip(rows) {
                let best =
                    scores.indexed_iter().max_by(|a, b| a.1.total_cmp(b.1)).map(|(class, _)| class);
                correct += u64::from(best == Some(samples.targets[row]));
            }
        }
        correct
    }

    /// Each layer's input, and the scores.
    fn forward(&self, samples: &Samples, rows: &[usize]) -> [Array2<f32>; 3] {
        let [mut inputs, mut hidden] =
            self.shapes.map(|(width, _)| Array2::ones((rows.len(), width)));
        for (mut input, &row) in inputs.rows_mut().into_iter().zip(rows) {
            input.slice_mut(s![..-1]).assign(&ndarray::aview1(samples.row(row)));
        }
        general_mat_mul(1.0, &inputs, &self.weights(0), 0.0, &mut hidden.slice_mut(s![.., ..-1]));
        hidden.mapv_inplace(|unit| unit.max(0.0));
        let scores = hidden.dot(&self.weights(1));
        [inputs, hidden, scores]
    }

    fn weights(&self, layer: usize) -> ArrayView2<'_, f32> {
        let start = layer * self.shapes[0].0 * self.shapes[0].1;
        ArrayView2::from_shape(self.shapes[layer], &self.state[start..])
            .expect("the state holds both layers")
    }
}
