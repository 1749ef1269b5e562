//! A quick, seeded share of `make fuzz`: the same targets, on mutations of the same samples.

#[path = "../../fuzz/src/lib.rs"]
mod targets;

const MUTANTS: usize = 300;

#[test]
fn every_fuzz_target_takes_its_samples_and_their_mutants() {
    for target in targets::TARGETS {
        let (samples, mut random) = ((target.samples)(), fastrand::Rng::with_seed(1));
        assert!(samples.len() >= 8, "{} has few samples", target.name);
        samples.iter().for_each(|sample| (target.run)(sample));
        for _ in 0..MUTANTS {
            let mut mutant = samples[random.usize(..samples.len())].clone();
            for _ in 0..random.usize(1..4) {
                let (to, from) = (random.usize(..mutant.len()), random.usize(..mutant.len()));
                mutant[to] = if random.bool() { mutant[from] } else { random.u8(..) };
            }
            (target.run)(&mutant);
        }
    }
}
