//! Any text is a size that reads back the same, or is refused by name.
#![no_main]

use stratapool::parse_size;

libfuzzer_sys::fuzz_target!(|text: &str| match parse_size(text) {
    Ok(bytes) => {
        assert!(isize::try_from(bytes).is_ok());
        assert_eq!(parse_size(&bytes.to_string()), Ok(bytes));
        assert_eq!(parse_size(&format!(" {}\n", text.to_ascii_uppercase())), Ok(bytes));
    }
    Err(error) => assert!(error.to_string().starts_with(&format!("{text:?} is not a size"))),
});
