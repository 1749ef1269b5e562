//! How long placing one flow takes on 1,024 CPUs: `cargo bench -p topology`.

use std::hint::black_box;
use std::time::{Duration, Instant};

use topology::{Machine, Occupancy, Request, place};

const ROUNDS: usize = 1000;

fn main() {
    for description in ["pack:4 numa:4 l3:4 core:8 pu:2", "pack:8 numa:4 l3:4 core:8 pu:1"] {
        let machine = Machine::synthetic(description).expect("a valid description");
        let allowed = machine.cpus();
        println!("{}", machine.tree().summary);
        for percent_taken in [0, 50] {
            let mut random = fastrand::Rng::with_seed(1);
            let mut occupancy = Occupancy::default();
            for core in machine.cores.iter().filter(|_| random.u8(..100) < percent_taken) {
                occupancy.add_flow(&core.cpus, false);
            }
            for cores in [1, 8, 64, 384] {
                let near = machine.cores[100..108].iter().collect();
                let request = Request { cores, near, ..Request::default() };
                // The daemon narrows the machine to the caller's cpuset each time, so that is timed too.
                let once = |_| {
                    let start = Instant::now();
                    black_box(place(&machine.restricted(&allowed), &occupancy, &request)).expect("room");
                    start.elapsed()
                };
                let mut times: Vec<Duration> = (0..ROUNDS).map(once).collect();
                times.sort();
                let (median, p99) = (times[ROUNDS / 2], times[ROUNDS * 99 / 100]);
                println!(
                    "  {percent_taken:>2}% taken, {cores:>3} cores: median {median:>8.1?}, p99 {p99:>8.1?}"
                );
            }
        }
    }
}
