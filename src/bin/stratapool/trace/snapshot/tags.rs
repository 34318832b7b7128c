//! Chooses the frame of a stack that becomes a block's tag.

use std::collections::HashMap;
use std::rc::Rc;

use super::super::fault::Fault;
use super::frame::{self, Role};
use super::graph::{Fields, Graph, Id};

type Label = (Role, Rc<str>);

/// Stacks and frames are shared, so each is looked at once.
pub struct Tags<'g> {
    graph: &'g Graph,
    stacks: HashMap<Id, Option<Rc<str>>>,
    frames: HashMap<Id, Option<Label>>,
}

impl<'g> Tags<'g> {
    pub fn new(graph: &'g Graph) -> Self {
        Self { graph, stacks: HashMap::new(), frames: HashMap::new() }
    }

    /// The tag of a list of frames, which has the innermost first.
    pub fn of(&mut self, stack: Option<Id>) -> Result<Option<Rc<str>>, Fault> {
        let Some(stack) = stack else { return Ok(None) };
        if let Some(tag) = self.stacks.get(&stack) {
            return Ok(tag.clone());
        }
        let mut best: Option<Label> = None;
        for &frame in self.graph.list(stack)? {
            let Some((role, name)) = self.label(frame)? else { continue };
            // The outermost operator is the one that was asked for: the inner ones end in `empty`.
            if best.as_ref().is_none_or(|&(best, _)| best < role || best == Role::Operator) {
                best = Some((role, name));
            }
            if role == Role::Program {
                break;
            }
        }
        let tag = best.map(|(_, name)| name);
        self.stacks.insert(stack, tag.clone());
        Ok(tag)
    }

    fn label(&mut self, frame: Id) -> Result<Option<Label>, Fault> {
        if let Some(label) = self.frames.get(&frame) {
            return Ok(label.clone());
        }
        let label = label(self.graph.fields(frame)?)?;
        self.frames.insert(frame, label.clone());
        Ok(label)
    }
}

fn label(frame: Fields<'_>) -> Result<Option<Label>, Fault> {
    let (path, name) = (frame.text("filename")?, frame.text("name")?);
    // Python gives -1 for an instruction that has no line.
    let line = frame.handle("line")?.filter(|&line| line < i32::MAX as u64).unwrap_or(0);
    let described = frame::describe(path.unwrap_or_default(), line, name.unwrap_or_default());
    Ok(described.map(|(role, name)| (role, name.into())))
}
