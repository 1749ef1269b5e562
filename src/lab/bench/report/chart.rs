//! Bar charts of rates, in SVG. Lengths are percentages, so a chart takes any width and its text keeps its size.

use maud::{Markup, PreEscaped, html};

use super::figures::{Row, SuiteReport};

pub const STYLE: &str = include_str!("chart.css");

/// Rates that differ by less than this factor are level: the next run may show them the other way round.
const LEVEL: f64 = 1.1;
const BAR_PITCH_PX: usize = 39;
const AXIS_PX: usize = 36;
const FILE_WIDTH_PX: usize = 440;
const FILE_MARGIN_PX: usize = 18;

struct Bar<'a> {
    label: &'a str,
    row: &'a Row,
}

/// The subjects of one case. Its title compares two of them.
pub struct Chart<'a> {
    pub finding: String,
    pub case: String,
    unit: &'a str,
    bars: Vec<Bar<'a>>,
    /// The position of the bar that the finding is about.
    featured: usize,
}

impl<'a> Chart<'a> {
    /// It sets the fastest subject, or smpdc's fastest, against the baseline. `None` if the case has no rows.
    pub fn of(suite: &'a SuiteReport, case: &str) -> Option<Self> {
        let bars: Vec<_> = suite.findings.rows_of(case).map(|row| Bar { label: &row.subject, row }).collect();
        let first = bars.first()?;
        let featured = fastest(&bars, |bar| bar.label.starts_with("smpdc"))
            .or_else(|| fastest(&bars, |bar| bar.label != first.label))
            .unwrap_or(0);
        let [own, other] = [&bars[featured], first].map(|bar| format!("“{}”", bar.label));
        let finding = if featured == 0 {
            format!("{own} reaches {} a second", rounded(first.row.per_second))
        } else {
            compare((&own, bars[featured].row), (&other, first.row))
        };
        Some(Self { finding, case: in_words(case), unit: suite.unit_of(case), bars, featured })
    }

    /// A case of the suite `commit`. It sets the default encoding against the fastest other store.
    pub fn against_peers(suite: &'a SuiteReport, case: &str) -> Option<Self> {
        let bar = |row: &'a Row| match &*row.subject {
            "smpdc MessagePack" => Some(Bar { label: "smpdc", row }),
            label if label.starts_with("smpdc") || label == "disk floor" => None,
            label => Some(Bar { label, row }),
        };
        let mut bars: Vec<_> = suite.findings.rows_of(case).filter_map(bar).collect();
        bars.sort_by(|a, b| b.row.per_second.total_cmp(&a.row.per_second));
        let featured = fastest(&bars, |bar| bar.label == "smpdc")?;
        let rival = &bars[fastest(&bars, |bar| bar.label != "smpdc")?];
        let finding = compare(("smpdc", bars[featured].row), (rival.label.split(' ').next()?, rival.row));
        Some(Self { finding, case: in_words(case), unit: "durable commits", bars, featured })
    }

    fn height_px(&self) -> usize {
        self.bars.len() * BAR_PITCH_PX + AXIS_PX
    }

    /// The bars and their axis.
    pub fn plot(&self) -> Markup {
        let ticks = ticks(self.bars.iter().map(|bar| bar.row.per_second_max).fold(0.0, f64::max));
        let at = |per_second: f64| format!("{:.1}%", 100.0 * per_second / ticks[ticks.len() - 1]);
        let axis_y = self.bars.len() * BAR_PITCH_PX - 2;
        html! {
            svg.chart role="img" aria-label=(self.finding) width="100%" height=(self.height_px()) {
                @for (position, Bar { label, row }) in self.bars.iter().enumerate() {
                    @let y = position * BAR_PITCH_PX;
                    g.featured[position == self.featured] {
                        text y=(y + 13) { (label) tspan.rate dx="8" { (rounded(row.per_second)) } }
                        rect.bar y=(y + 18) width=(at(row.per_second)) height="11" {}
                        line.spread x1=(at(row.per_second_min)) x2=(at(row.per_second_max))
                            y1={ (y + 23) ".5" } y2={ (y + 23) ".5" } {}
                    }
                }
                line.axis x2="100%" y1=(axis_y) y2=(axis_y) {}
                @for (position, &tick) in ticks.iter().enumerate() {
                    @let anchor = if position == 0 { "start" } else if position + 1 < ticks.len() { "middle" } else { "end" };
                    line.axis x1=(at(tick)) x2=(at(tick)) y1=(axis_y) y2=(axis_y + 4) {}
                    text.note x=(at(tick)) y=(axis_y + 17) text-anchor=(anchor) { (rounded(tick)) }
                }
                text.note x="50%" y=(axis_y + 33) text-anchor="middle" { (self.unit) " a second; longer is better" }
            }
        }
    }
}

/// An image file. It has its own background, because a page's colours need not be those that the system prefers.
pub fn image(charts: &[Chart], caption: &[String]) -> String {
    let mut y = FILE_MARGIN_PX;
    let mut take = |height_px| {
        y += height_px;
        y - height_px
    };
    let content = html! {
        @for chart in charts {
            text.finding y=(take(22) + 15) { (chart.finding) }
            text.case y=(take(26) + 13) { (chart.case) }
            svg y=(take(chart.height_px() + 20)) { (chart.plot()) }
        }
        @for line in caption { text.note y=(take(16) + 8) { (line) } }
    };
    let height_px = y + FILE_MARGIN_PX / 2;
    let file = html! {
        svg.chart xmlns="http://www.w3.org/2000/svg" width=(FILE_WIDTH_PX) height=(height_px)
            viewBox={ "0 0 " (FILE_WIDTH_PX) " " (height_px) } {
            style { (PreEscaped(STYLE)) }
            rect.card width="100%" height="100%" rx="8" {}
            svg x=(FILE_MARGIN_PX) width=(FILE_WIDTH_PX - 2 * FILE_MARGIN_PX) { (content) }
        }
    };
    file.into_string() + "\n"
}

fn fastest(bars: &[Bar], is_wanted: impl Fn(&Bar) -> bool) -> Option<usize> {
    let wanted = bars.iter().enumerate().filter(|(_, bar)| is_wanted(bar));
    wanted
        .max_by(|(_, a), (_, b)| a.row.per_second.total_cmp(&b.row.per_second))
        .map(|(position, _)| position)
}

fn compare((name, row): (&str, &Row), (other_name, other): (&str, &Row)) -> String {
    match row.per_second / other.per_second {
        ratio if ratio >= 9.95 => format!("{name} is {ratio:.0} times as fast as {other_name}"),
        ratio if ratio >= LEVEL => format!("{name} is {ratio:.1} times as fast as {other_name}"),
        ratio if ratio > 1.0 / LEVEL => format!("{name} is level with {other_name}"),
        ratio => format!("{name} reaches {:.0}% of the rate of {other_name}", 100.0 * ratio),
    }
}

/// Spells a case such as `16x32` out.
fn in_words(case: &str) -> String {
    let shape = case.split_once('x').and_then(|(a, b)| a.parse::<u32>().ok().zip(b.parse::<u32>().ok()));
    match shape {
        Some((1, 1)) => "one connection, one commit at a time".into(),
        Some((connections, 1)) => format!("{connections} connections, one commit at a time on each"),
        Some((connections, depth)) => format!("{connections} connections, {depth} commits in flight on each"),
        None => case.into(),
    }
}

/// From zero to `largest` or beyond, in up to three round steps. The labels of more would collide on a phone.
fn ticks(largest: f64) -> Vec<f64> {
    let largest = largest.max(f64::EPSILON);
    let power = 10_f64.powf((largest / 3.0).log10().floor());
    let steps = [1.0, 1.5, 2.0, 2.5, 3.0, 4.0, 5.0].map(|factor| factor * power);
    let step = steps.into_iter().find(|&step| 3.0 * step >= largest).unwrap_or(10.0 * power);
    (0..=3).map(|count| f64::from(count) * step).take_while(|tick| tick - step < largest).collect()
}

/// To three digits, with commas between the thousands.
fn rounded(number: f64) -> String {
    let mut text = format!("{number:.2e}").parse().unwrap_or(number).to_string();
    let whole_digits = text.find('.').unwrap_or(text.len());
    (1..whole_digits).rev().skip(2).step_by(3).for_each(|position| text.insert(position, ','));
    text
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::bench::report::figures::Findings;

    #[test]
    fn numbers_and_axes_are_round() {
        assert_eq!(
            [0.0, 1.163, 999.9, 62_949.0, 1_234_567.0].map(rounded).join(" "),
            "0 1.16 1,000 62,900 1,230,000"
        );
        assert_eq!(ticks(425_000.0), [0.0, 150_000.0, 300_000.0, 450_000.0]);
        assert_eq!(ticks(18.0), [0.0, 10.0, 20.0]);
    }

    #[test]
    fn the_headline_names_the_fastest_peer_whoever_wins() {
        let finding = |rates: [f64; 5]| {
            let subjects = ["Valkey 9", "smpdc MessagePack", "smpdc compact", "SQLite 3", "disk floor"];
            let row = |(subject, rate)| {
                serde_json::from_value(serde_json::json!({
                    "case": "1x1", "subject": subject, "per_second": rate, "per_second_min": rate,
                    "per_second_max": rate, "p50_us": 0, "p95_us": 0, "p99_us": 0,
                }))
            };
            let rows = subjects.into_iter().zip(rates).map(row).collect::<Result<_, _>>().unwrap();
            let findings = Findings::of(rows, Vec::new());
            let suite = SuiteReport { suite: "commit", about: "", unit: "", seconds_per_turn: 1.0, findings };
            Chart::against_peers(&suite, "1x1").unwrap().finding
        };
        assert_eq!(finding([2.0, 5.0, 9.0, 1.0, 9.0]), "smpdc is 2.5 times as fast as Valkey");
        assert_eq!(finding([2.0, 5.0, 9.0, 4.8, 9.0]), "smpdc is level with SQLite");
        assert_eq!(finding([2.0, 4.0, 9.0, 8.0, 9.0]), "smpdc reaches 50% of the rate of SQLite");
    }
}
