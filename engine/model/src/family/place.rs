use crate::{Description, Part, Role};

/// Where a role lies in a checkpoint: rows of one stored tensor. A vector's values count as its rows.
pub struct Place {
    pub tensor: String,
    pub shape: Vec<usize>,
    pub first_row: usize,
    /// For rows that lie in runs: the length of one, and the distance between their starts.
    pub runs: Option<(usize, usize)>,
    /// It is stored as inputs by outputs.
    pub transposed: bool,
    /// Added to each stored value.
    pub offset: f32,
}

impl Place {
    /// All of the module's weight, or of its bias.
    pub fn whole(model: &Description, role: Role, module: impl std::fmt::Display) -> Self {
        let (rows, columns) = model.shape(role);
        Self {
            tensor: format!("{module}.{}", if role.is_bias() { "bias" } else { "weight" }),
            shape: if role.is_vector() { vec![columns] } else { vec![rows, columns] },
            first_row: 0,
            runs: None,
            transposed: false,
            offset: 0.0,
        }
    }

    /// A share of a module that holds these parts, one after another. Without parts it is all of it.
    pub fn fused(model: &Description, role: Role, module: impl std::fmt::Display, parts: &[Part]) -> Self {
        let mut place = Self::whole(model, role, module);
        let (Role::Weight { layer, part } | Role::Expert { layer, part, .. }, false) =
            (role.weight(), parts.is_empty())
        else {
            return place;
        };
        let rows = |part: &Part| model.shape(Role::Weight { layer, part: *part }).0;
        place.shape[0] = parts.iter().map(rows).sum();
        place.first_row = parts.iter().take_while(|other| **other != part).map(rows).sum();
        place
    }

    /// A share of one of two tensors that hold all experts: each one's gate and up rows, or its down rows.
    pub fn stacked(model: &Description, role: Role, [gate_up, down]: [String; 2]) -> Self {
        let (Role::Expert { part, expert, .. }, Some(experts)) = (role, model.experts) else {
            unreachable!("only experts are stacked")
        };
        let (tensor, mut place) = match part {
            Part::Down => (down, Self::whole(model, role, "")),
            _ => (gate_up, Self::fused(model, role, "", &[Part::Gate, Part::Up])),
        };
        place.first_row += expert * place.shape[0];
        place.shape.insert(0, experts.count);
        Self { tensor, ..place }
    }

    /// The stored row of one of the role's, and how many more of them follow it directly.
    pub fn run(&self, row: usize) -> (usize, usize) {
        match self.runs {
            None => (self.first_row + row, usize::MAX),
            Some((length, distance)) => {
                (self.first_row + row / length * distance + row % length, length - row % length)
            }
        }
    }
}
