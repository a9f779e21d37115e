//! Write latency through a handoff, as SVG.

use std::time::Instant;

use super::stalls::Run;

const WIDTH: f64 = 820.0;
const LEFT: f64 = 60.0;
const RIGHT: f64 = WIDTH - 20.0;
const PANEL: f64 = 215.0;
/// The height of a factor of ten. The axis runs from 1 ms to a little over 10 s.
const DECADE: f64 = 32.0;
const HEIGHT: f64 = 4.5 * DECADE;
const LEAD_IN: f64 = 4.0;
const LEAD_OUT: f64 = 12.0;

/// One panel for each run, on the same axes.
pub fn draw(panels: &[(&str, &Run)]) -> String {
    let length = |run: &Run| (run.phases[2].to - run.phases[0].from).as_secs_f64();
    let end = panels.iter().map(|(_, run)| length(run)).fold(0.0, f64::max) + LEAD_OUT;
    let height = PANEL * panels.len() as f64 + 20.0;
    let mut svg = vec![
        format!(
            r##"<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {height}" font-family="sans-serif" font-size="12" fill="#333">"##
        ),
        r#"<rect width="100%" height="100%" fill="white"/>"#.into(),
    ];
    for (index, (title, run)) in panels.iter().enumerate() {
        svg.push(format!(r#"<g transform="translate(0 {})">"#, 48.0 + PANEL * index as f64));
        svg.extend(panel(title, run, end));
        svg.push("</g>".into());
    }
    let caption = "Seconds from the first command. Each dot is one write through the load balancer; a red bar is a wait over 0.5 s.";
    svg.extend([text(WIDTH / 2.0, height - 6.0, "middle", caption), "</svg>\n".into()]);
    svg.join("\n")
}

fn panel(title: &str, run: &Run, end: f64) -> Vec<String> {
    let origin = run.phases[0].from;
    let since = |time: Instant| (time - origin).as_secs_f64() - (origin - time).as_secs_f64();
    let x = |seconds: f64| LEFT + (seconds + LEAD_IN) / (end + LEAD_IN) * (RIGHT - LEFT);
    let y = |seconds: f64| (HEIGHT - (seconds.log10() + 3.0) * DECADE).clamp(0.0, HEIGHT);

    let longest = run.observed.longest_stall_after_rest().as_secs_f64();
    let heading =
        format!(r#"<tspan font-weight="bold" font-size="14">{title}: longest stall {longest:.2} s</tspan>"#);
    let mut parts = vec![text(LEFT, -26.0, "start", &heading)];
    let styles = [("#f6d9a8", "end"), ("#e6edf5", "middle"), ("#f6d9a8", "start")];
    for (phase, (colour, anchor)) in run.phases.iter().zip(styles) {
        let (from, to) = (x(since(phase.from)), x(since(phase.to)));
        let width = (to - from).max(1.5);
        parts.push(format!(r#"<rect x="{from:.1}" width="{width:.1}" height="{HEIGHT}" fill="{colour}"/>"#));
        let at = match anchor {
            "end" => to,
            "start" => from,
            _ => from.midpoint(to),
        };
        parts.push(text(at, -6.0, anchor, phase.name));
    }
    for (seconds, label) in [(0.001, "1 ms"), (0.01, "10 ms"), (0.1, "0.1 s"), (1.0, "1 s"), (10.0, "10 s")] {
        parts.push(format!(
            r##"<path d="M{LEFT} {:.1}H{RIGHT}" stroke="#ccc" stroke-width=".6"/>"##,
            y(seconds)
        ));
        parts.push(text(LEFT - 6.0, y(seconds) + 4.0, "end", label));
    }
    let tick = 5 * (end as usize).div_ceil(100);
    parts.extend(
        (0..=end as u32).step_by(tick).map(|at| text(x(at.into()), HEIGHT + 15.0, "middle", &at.to_string())),
    );

    parts.push(r##"<g fill="#1f5fa8">"##.into());
    for (start, wait) in [run.observed.fresh.stalls(), run.observed.kept.stalls()].concat() {
        let (at, wait) = (since(start), wait.as_secs_f64());
        if wait > 0.5 {
            let (from, to, level) = (x(at), x((at + wait).min(end)), y(wait));
            parts.push(format!(
                r##"<path d="M{from:.1} {level:.1}H{to:.1}" stroke="#c0392b" stroke-width="3"/>"##
            ));
        } else if (-LEAD_IN..end).contains(&at) {
            parts.push(format!(r#"<circle cx="{:.1}" cy="{:.1}" r="1.3"/>"#, x(at), y(wait)));
        }
    }
    parts.push("</g>".into());
    parts
}

fn text(x: f64, y: f64, anchor: &str, content: &str) -> String {
    format!(r#"<text x="{x:.1}" y="{y:.1}" text-anchor="{anchor}">{content}</text>"#)
}
