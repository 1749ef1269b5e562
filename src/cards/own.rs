//! The user's own settings, which have no schema: each reaches the program as its author meant it, or is refused.
//!
//! A spelling such as `100_000` is text in YAML 1.2, and is fingerprinted as text. Reading it as a number would change
//! what signed cards mean, so it is refused.
//!
//! | Written | The program gets |
//! |---|---|
//! | `100000`, `0x1F`, `!!int 100_000` | an integer |
//! | `1.0`, `1e-4`, `1e3`, `!!float 3` | a float |
//! | `true`, `false`, `null` | those |
//! | `none`, `cuda:0`, `1.2.3`, `30s`, `"007"` | text |
//! | `100_000`, `1,000`, `0,5`, `007`, `0o17`, `50%`, `10k`, `1/255`, `(1, 2)`, `inf`, `yes`, `off`, `None` | an error |
//! | `{threshold:0.5}`, with no space; a number with a pasted dash or a no-break space | an error |

use serde_json::Value;
use values::pasted;

use crate::fault::{Code, Faults};
use crate::refusals::accept;
use crate::scalars::{EXACT_MAX, Refusal, mismatch, plain_number};
use crate::yaml::{Content, Node};

/// What the program gets for `node`, whose normal form is `normal`. They differ in that `1.0` stays a float.
pub fn value(faults: &mut Faults, node: &Node, normal: &Value, path: &str) -> Value {
    match &node.content {
        Content::Scalar { text, is_quoted: false, line } => {
            accept(faults, scalar(text, normal, *line > node.line), node, path)
        }
        Content::List(items) => items
            .iter()
            .enumerate()
            .map(|(position, item)| value(faults, item, &normal[position], path))
            .collect(),
        Content::Map(entries) => entries
            .iter()
            .map(|(key, node)| (key.to_string(), value(faults, node, &normal[&**key], path)))
            .collect(),
        _ => normal.clone(),
    }
}

fn scalar(text: &str, normal: &Value, is_below_key: bool) -> Result<Value, Refusal> {
    let advice = match normal {
        Value::Number(_) => return number(text, normal),
        Value::String(_) if is_below_key && is_entry(text) => "put a space after each `:` or `-`".into(),
        Value::String(_) => match likely_meaning(text) {
            Some(advice) => advice,
            None => return Ok(normal.clone()),
        },
        _ => return Ok(normal.clone()),
    };
    mismatch(format!("`{text:.80}` would be text; {advice}, or put it in straight quotes"))
}

fn number(text: &str, normal: &Value) -> Result<Value, Refusal> {
    if matches!(text.trim_start_matches(['+', '-']).as_bytes(), [b'0', b'0'..=b'9', ..]) {
        return mismatch(format!(
            "`{text:.80}` may be octal, decimal or text; drop the leading zero, or quote it"
        ));
    }
    let Some(float) = text.parse::<f64>().ok().filter(|_| text.contains(['.', 'e', 'E'])) else {
        return Ok(normal.clone());
    };
    let mut digits = text.bytes().take_while(|digit| !digit.eq_ignore_ascii_case(&b'e'));
    let has_vanished = float == 0.0 && digits.any(|digit| matches!(digit, b'1'..=b'9'));
    let is_rounded =
        float.abs() >= EXACT_MAX as f64 && plain_number(&format!("{float:e}")).as_ref() != Some(normal);
    if has_vanished || is_rounded {
        return Err((Code::Precision, format!("{text:.80} does not fit a float of 64 bits")));
    }
    Ok(float.into())
}

/// Such as `iou:0.5`, `iou = 0.5` or `-cat` on a line of its own.
fn is_entry(text: &str) -> bool {
    let rest = text.trim_start_matches(|letter: char| letter.is_alphanumeric() || "_-.".contains(letter));
    text.starts_with('-') || (rest.trim_start().starts_with([':', '=', '：']) && !rest.starts_with("://"))
}

/// What to write instead, if `text` looks like anything but text.
fn likely_meaning(text: &str) -> Option<String> {
    let typed: String = text.chars().filter_map(as_typed).collect();
    let bare = typed.split('#').next()?.trim().trim_end_matches([',', ';']).trim_end();
    let is_numeral =
        |text: &str| text.contains(|it: char| it.is_ascii_digit()) && text.parse::<f64>().is_ok();
    let is_wrapped = |open, close| bare.starts_with(open) && bare.ends_with(close);
    let unsigned = bare.trim_start_matches(['+', '-']).to_lowercase();
    let advice = match &*bare.to_lowercase() {
        "true" | "yes" | "on" => "write true".into(),
        "false" | "no" | "off" => "write false".into(),
        // In lowercase it is a common word, as in `reduction: none`.
        _ if bare == "None" || bare.eq_ignore_ascii_case("null") => "write null".into(),
        _ if matches!(&*unsigned, "inf" | "infinity" | "nan") => {
            "a number must be finite, so write a large one".into()
        }
        _ if text.starts_with(['\u{2018}', '\u{201c}', '\u{201e}']) => "drop the curly quotes".into(),
        _ if is_wrapped('(', ')')
            && bare[1..bare.len() - 1].split_terminator(',').all(|it| is_numeral(it.trim())) =>
        {
            "write a list as [a, b]".into()
        }
        _ if is_numeral(&bare.replace('_', "")) && !bare.starts_with('_') => {
            format!("write {}", bare.replace('_', ""))
        }
        _ if is_grouped(&unsigned) || is_in_other_notation(&unsigned, is_numeral) => {
            "write it as a plain number, such as 1500, 0.25 or 1e-4".into()
        }
        _ => return None,
    };
    Some(advice)
}

/// The character that a keyboard would have given.
fn as_typed(letter: char) -> Option<char> {
    match letter {
        '\u{2010}'..='\u{2015}' | '\u{2212}' => Some('-'),
        '\u{ff01}'..='\u{ff5e}' => char::from_u32(u32::from(letter) - 0xfee0),
        '\u{2019}' => Some('\''),
        _ if letter.is_whitespace() => Some(' '),
        _ => pasted::describe(letter).is_none().then_some(letter),
    }
}

/// With thousands set apart, or with a decimal comma.
fn is_grouped(text: &str) -> bool {
    let is_digits = |text: &str| !text.is_empty() && text.bytes().all(|digit| digit.is_ascii_digit());
    let is_whole = |whole: &str, separators: &[char]| {
        let mut groups = whole.split(separators);
        groups.next().is_some_and(is_digits) && groups.all(|group| group.len() == 3 && is_digits(group))
    };
    let with_comma = text.split_once(',').is_some_and(|(whole, fraction)| {
        is_whole(whole, &['.', ' ', '\'']) && format!("0.{fraction}").parse::<f64>().is_ok()
    });
    let (whole, fraction) = text.split_once('.').unwrap_or((text, "0"));
    with_comma || (is_whole(whole, &[',', ' ', '\'']) && is_digits(fraction))
}

/// In another base, with a suffix of scale or type, or as arithmetic. `text` is in lowercase.
fn is_in_other_notation(text: &str, is_numeral: impl Fn(&str) -> bool) -> bool {
    let in_base = |(prefix, radix)| {
        text.strip_prefix(prefix)
            .is_some_and(|digits: &str| u128::from_str_radix(&digits.replace('_', ""), radix).is_ok())
    };
    let has_suffix =
        text.strip_suffix(['%', 'k']).or(text.strip_suffix('f').filter(|it| it.contains(['.', '-'])));
    let operands: Vec<_> = text.split(['*', '/', '^']).filter(|it| !it.is_empty()).collect();
    // With two slashes it is a date.
    let is_arithmetic = operands.len() > 1
        && text.matches('/').count() < 2
        && operands.iter().all(|it| is_numeral(it.trim()));
    [("0x", 16), ("0o", 8), ("0b", 2)].into_iter().any(in_base)
        || has_suffix.is_some_and(|it| is_numeral(it.trim_end()))
        || is_arithmetic
}
