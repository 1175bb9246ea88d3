//! The privacy accountant: Rényi differential privacy of Gaussian noise, with no sampling.
//!
//! Cohorts are filled by whoever comes first, which earns no amplification, and lets one client take
//! another's place. So a sum's sensitivity is twice the clipping norm.

use crate::settings::Privacy;

impl Privacy {
    /// One draw's Rényi divergence, over its order.
    pub fn cost(&self) -> f64 {
        0.5 / (self.noise_multiplier / 2.0).powi(2)
    }

    pub fn epsilon(&self, spent: f64) -> f64 {
        let at = |order: f64| {
            spent * order + (1.0 - 1.0 / order).ln() - (self.delta * order).ln() / (order - 1.0)
        };
        // The orders that dp-accounting tries.
        let orders =
            (11..110).map(|tenths| f64::from(tenths) / 10.0).chain((11..64).map(f64::from));
        let least =
            orders.chain([128.0, 256.0, 512.0, 1024.0]).map(at).fold(f64::INFINITY, f64::min);
        if spent > 0.0 { least.max(0.0) } else { 0.0 }
    }

    pub fn affords_another(&self, spent: f64) -> bool {
        self.max_epsilon.is_none_or(|most| self.epsilon(spent + self.cost()) <= most)
    }
}
