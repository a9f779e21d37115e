//! Stops the parser's scanner from reading too far ahead.
//!
//! Any `[...]` or `{...}` may turn out to be a key, so the scanner queues all of its tokens before
//! the parser yields the first event. No limit on events can bound that queue.

use std::cell::Cell;

use saphyr_parser::{Input, StrInput};

const BYTE_ORDER_MARK: char = '\u{feff}';

pub struct LimitedInput<'a> {
    pub text: StrInput<'a>,
    /// `None` once the scanner has asked for more.
    pub tokens_left: &'a Cell<Option<usize>>,
}

impl Input for LimitedInput<'_> {
    /// The scanner has no limit of its own, but looks for a byte-order mark before each token, and
    /// fails on one. `tests/yaml_memory.rs` notices a release that no longer does.
    fn next_char_is(&self, c: char) -> bool {
        if c == BYTE_ORDER_MARK {
            self.tokens_left.update(|left| left?.checked_sub(1));
            if self.tokens_left.get().is_none() {
                return true;
            }
        }
        self.text.next_char_is(c)
    }

    fn lookahead(&mut self, count: usize) {
        self.text.lookahead(count);
    }

    fn buflen(&self) -> usize {
        self.text.buflen()
    }

    fn bufmaxlen(&self) -> usize {
        self.text.bufmaxlen()
    }

    fn raw_read_ch(&mut self) -> char {
        self.text.raw_read_ch()
    }

    fn raw_read_non_breakz_ch(&mut self) -> Option<char> {
        self.text.raw_read_non_breakz_ch()
    }

    fn skip(&mut self) {
        self.text.skip();
    }

    fn skip_n(&mut self, count: usize) {
        self.text.skip_n(count);
    }

    fn peek(&self) -> char {
        self.text.peek()
    }

    fn peek_nth(&self, n: usize) -> char {
        self.text.peek_nth(n)
    }

    fn peek_opt(&self) -> Option<char> {
        self.text.peek_opt()
    }
}
