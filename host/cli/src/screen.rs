//! Fitting text to a terminal, or to 80 columns where there is none.

use anstream::{AutoStream, ColorChoice};
use anstyle::{AnsiColor, Style};
use hostler_core::printable;
use textwrap::core::display_width;
use textwrap::{Options, WordSplitter};

pub const PLAIN: Style = Style::new();
pub const BOLD: Style = Style::new().bold();
pub const GOOD: Style = AnsiColor::Green.on_default();
pub const WARN: Style = AnsiColor::Yellow.on_default();
pub const BAD: Style = AnsiColor::Red.on_default().bold();

#[derive(Clone, Copy)]
pub struct Screen {
    pub width: usize,
    pub height: usize,
    colour: bool,
}

impl Screen {
    pub const CLEAR: &str = "\x1b[2J";
    pub const LABEL_INDENT: &str = "      ";

    pub fn of_stdout() -> Self {
        let size = rustix::termios::tcgetwinsize(std::io::stdout()).ok();
        let size = size.filter(|size| size.ws_col > 0 && size.ws_row > 0);
        let (width, height) = size.map_or((80, 24), |size| (size.ws_col, size.ws_row));
        let colour = AutoStream::choice(&std::io::stdout()) != ColorChoice::Never;
        Self { width: width.max(27).into(), height: height.max(2).into(), colour }
    }

    #[cfg(test)]
    pub fn plain(width: usize) -> Self {
        Self { width, height: 24, colour: false }
    }

    pub fn paint(self, style: Style, text: &str) -> String {
        if self.colour { format!("{style}{text}{style:#}") } else { text.into() }
    }

    /// Wraps a sentence. Continuation lines are indented, so that no text can pass for the start of
    /// another sentence.
    pub fn sentence(self, text: &str) -> String {
        self.indented(text, "    ")
    }

    /// A check's result: a coloured word like `ok`, and then its wrapped text.
    pub fn labelled(self, label: &str, style: Style, text: &str) -> String {
        let mut shown = self.indented(&format!("{label:5} {text}"), Self::LABEL_INDENT);
        shown.replace_range(..label.len(), &self.paint(style, label));
        shown
    }

    pub fn indented(self, text: &str, indent: &str) -> String {
        let options = Options::new(self.width).subsequent_indent(indent);
        textwrap::fill(&printable(text), options.word_splitter(WordSplitter::NoHyphenation)) + "\n"
    }

    /// Draws over the last frame, without the flicker of clearing it first.
    pub fn frame(self, text: &str) -> String {
        let mut lines = Vec::from_iter(text.lines().map(String::from));
        if lines.len() >= self.height {
            let hidden = lines.split_off(self.height - 2).len();
            lines.push(format!("({hidden} more lines)"));
        }
        let lines = String::from_iter(lines.iter().map(|line| format!("\x1b[2K{line}\n")));
        format!("\x1b[H{lines}\x1b[J")
    }
}

/// Shortens a text to the width, and marks the cut with an ellipsis.
pub fn cut(text: &str, width: usize) -> String {
    if display_width(text) <= width {
        return text.into();
    }
    let ends = text.char_indices().map(|(at, _)| at);
    let end = ends.take_while(|&end| display_width(&text[..end]) < width).last().unwrap_or(0);
    format!("{}…", &text[..end])
}
