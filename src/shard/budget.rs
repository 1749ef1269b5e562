//! An amount that several threads draw on.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use hashbrown::HashMap;

#[derive(Default)]
pub struct Budget {
    used: AtomicU64,
}

/// One holder's part of a budget. Dropping it gives that back.
pub struct Share {
    budget: Arc<Budget>,
    amount: u64,
}

/// A budget for each user.
#[derive(Default)]
pub struct Budgets<B = Budget>(Mutex<HashMap<u32, Arc<B>>>);

impl<B: Default> Budgets<B> {
    pub fn of(&self, uid: u32) -> Arc<B> {
        let mut budgets = self.0.lock().expect("a panic ends the process");
        if budgets.len() == budgets.capacity() {
            budgets.retain(|_, budget| Arc::strong_count(budget) > 1);
        }
        budgets.entry(uid).or_default().clone()
    }

    /// Those who hold a share.
    pub fn users(&self) -> Vec<u32> {
        let budgets = self.0.lock().expect("a panic ends the process");
        budgets.iter().filter(|(_, budget)| Arc::strong_count(budget) > 1).map(|(uid, _)| *uid).collect()
    }
}

impl Budget {
    pub fn share(self: &Arc<Self>, amount: u64) -> Share {
        self.used.fetch_add(amount, Relaxed);
        Share { budget: self.clone(), amount }
    }

    pub fn used(&self) -> u64 {
        self.used.load(Relaxed)
    }
}

impl Share {
    pub fn amount(&self) -> u64 {
        self.amount
    }

    pub fn set(&mut self, amount: u64) {
        if amount != self.amount {
            self.budget.used.fetch_add(amount.wrapping_sub(self.amount), Relaxed);
            self.amount = amount;
        }
    }

    /// The most that this share can be while the whole stays within `limit`.
    pub fn ceiling(&self, limit: u64) -> u64 {
        limit.saturating_sub(self.budget.used().saturating_sub(self.amount))
    }
}

impl Drop for Share {
    fn drop(&mut self) {
        self.set(0);
    }
}
