//! What the camera sees, and the match that the CPU finds in it.

pub const WIDTH: usize = 648;
pub const HEIGHT: usize = 488;
/// The camera pads its rows.
pub const STRIDE: usize = 656;
/// The side of the template, which is the middle of the object.
pub const PATTERN: usize = 16;
const OBJECT: usize = 24;
const MARGIN: usize = (OBJECT - PATTERN) / 2;

/// The place whose sum of squared differences is the least.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Match {
    pub difference: u32,
    pub y: usize,
    pub x: usize,
}

/// A loop of noisy frames in which an object moves about.
pub struct Scene {
    pub frames: Vec<(Vec<u8>, Match)>,
    /// The edges of a frame, from the template's corner on. Its rows are `WIDTH` apart.
    pub pattern: Vec<i32>,
}

impl Scene {
    pub fn new(frames: usize) -> Self {
        let mut random = fastrand::Rng::with_seed(3);
        let object: Vec<u8> = (0..OBJECT * OBJECT).map(|_| random.u8(..240)).collect();
        let mut film = || {
            let (x, y) = (random.usize(..WIDTH - OBJECT), random.usize(..HEIGHT - OBJECT));
            let mut pixels: Vec<u8> = (0..STRIDE * HEIGHT).map(|_| random.u8(..240)).collect();
            for (row, from) in
                pixels[y * STRIDE + x..].chunks_mut(STRIDE).zip(object.chunks(OBJECT))
            {
                row.iter_mut()
                    .zip(from)
                    .for_each(|(pixel, value)| *pixel = value + random.u8(..16));
            }
            (pixels, x + MARGIN, y + MARGIN)
        };
        let (pixels, x, y) = film();
        let pattern = edges(&pixels).split_off(y * WIDTH + x);
        let frames = (0..frames).map(|_| {
            let (pixels, x, y) = film();
            let found = best_match(&edges(&pixels), &pattern);
            assert_eq!((found.x, found.y), (x, y), "the CPU finds the object where it was put");
            (pixels, found)
        });
        Self { frames: frames.collect(), pattern }
    }

    pub fn pattern_energy(&self) -> i32 {
        window(&self.pattern).flatten().map(|value| value * value).sum()
    }
}

fn edges(pixels: &[u8]) -> Vec<i32> {
    let wide: Vec<i32> =
        pixels.chunks(STRIDE).flat_map(|row| &row[..WIDTH]).map(|&p| p.into()).collect();
    let smooth = filter(&filter(&wide, (1, 0), [1, 2, 1]), (0, 1), [1, 2, 1]);
    let (across, down) = (filter(&smooth, (1, 0), [-1, 0, 1]), filter(&smooth, (0, 1), [-1, 0, 1]));
    across.iter().zip(down).map(|(across, down)| (across.abs() + down.abs()) / 16).collect()
}

fn filter(from: &[i32], (dx, dy): (usize, usize), taps: [i32; 3]) -> Vec<i32> {
    let at = |x: usize, y: usize| from[y.min(HEIGHT - 1) * WIDTH + x.min(WIDTH - 1)];
    let pixel = |x: usize, y: usize| {
        let before = at(x.saturating_sub(dx), y.saturating_sub(dy));
        taps[0] * before + taps[1] * at(x, y) + taps[2] * at(x + dx, y + dy)
    };
    (0..WIDTH * HEIGHT).map(|place| pixel(place % WIDTH, place / WIDTH)).collect()
}

fn window(from: &[i32]) -> impl Iterator<Item = &[i32]> {
    from.chunks(WIDTH).take(PATTERN).map(|row| &row[..PATTERN])
}

fn best_match(edges: &[i32], pattern: &[i32]) -> Match {
    let at = |x: usize, y: usize| {
        let rows = window(&edges[y * WIDTH + x..]).zip(window(pattern));
        let row =
            |(a, b): (&[i32], &[i32])| a.iter().zip(b).map(|(a, b)| (a - b).pow(2)).sum::<i32>();
        Match { difference: rows.map(row).sum::<i32>() as u32, y, x }
    };
    let places = (0..=HEIGHT - PATTERN).flat_map(|y| (0..=WIDTH - PATTERN).map(move |x| at(x, y)));
    places.min().expect("the template fits in a frame")
}
