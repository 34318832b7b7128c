//! What a row records.

use super::error::Flaw;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Action {
    Allocate,
    Free,
    Failure,
}

impl Action {
    pub fn parse(cell: &[u8]) -> Result<Self, Flaw> {
        let names: [(&[u8], Self); 3] = [
            (b"allocate", Self::Allocate),
            (b"free", Self::Free),
            (b"allocate failure", Self::Failure),
        ];
        (names.into_iter())
            .find_map(|(name, action)| cell.eq_ignore_ascii_case(name).then_some(action))
            .ok_or(Flaw::NotAnAction)
    }
}
