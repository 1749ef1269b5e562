//! The rules of cards, on the starters.
