//! Every parser gets a short run of seeded mutations. `fuzz/run` gives the same targets a long,
//! guided one.

use fastrand::Rng;

const MUTANTS: usize = 400;
const TOKENS: [&[u8]; 12] = [
    b"\"",
    b"\\",
    b"\n",
    b"{",
    b"[",
    b":",
    b"-",
    b"\xff",
    b"\xc3\xa9",
    b"\0",
    b"1e999",
    b"18446744073709551615",
];

fn mutate(seed: &[u8], random: &mut Rng) -> Vec<u8> {
    let mut bytes = seed.to_vec();
    for _ in 0..random.usize(1..4) {
        let start = random.usize(..=bytes.len());
        let end = bytes.len().min(start + random.usize(..12));
        let (place, new) = match random.u8(..5) {
            0 => (start..bytes.len(), Vec::new()),
            1 => (start..end, Vec::new()),
            2 => (start..start, bytes[start..end].to_vec()),
            3 => (start..end.min(start + 1), vec![random.u8(..)]),
            _ => (start..start, TOKENS[random.usize(..TOKENS.len())].to_vec()),
        };
        bytes.splice(place, new);
    }
    bytes
}

#[test]
fn every_parser_takes_its_samples_and_survives_their_mutants() {
    for target in crate::ALL {
        let seeds = (target.seeds)();
        let mut random = Rng::with_seed(1);
        assert!(
            seeds.iter().all(|seed| (target.run)(seed)),
            "{} yields nothing for a sample",
            target.name
        );
        for seed in seeds.iter().cycle().take(MUTANTS) {
            let mutant = mutate(seed, &mut random);
            let outcome = std::panic::catch_unwind(|| (target.run)(&mutant));
            assert!(
                outcome.is_ok(),
                "{} fails on {}",
                target.name,
                mutant.escape_ascii()
            );
        }
    }
}
