//! The instruction sets that the kernels are compiled for.

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum InstructionSet {
    Avx512Vnni,
    AvxVnni,
    Avx2,
}

impl InstructionSet {
    /// The fastest is first.
    pub const ALL: [Self; 3] = [Self::Avx512Vnni, Self::AvxVnni, Self::Avx2];

    pub fn name(self) -> &'static str {
        match self {
            Self::Avx512Vnni => "avx512-vnni",
            Self::AvxVnni => "avx-vnni",
            Self::Avx2 => "avx2",
        }
    }

    /// Those that this processor has, with the fastest first.
    pub fn available() -> impl Iterator<Item = Self> {
        Self::ALL.into_iter().filter(|set| set.is_available())
    }

    #[cfg(has_kernels)]
    pub fn is_available(self) -> bool {
        use std::arch::is_x86_feature_detected as has;
        let has_avx2 = has!("avx2") && has!("fma") && has!("f16c");
        match self {
            Self::Avx512Vnni => {
                has_avx2
                    && has!("avx512f")
                    && has!("avx512bw")
                    && has!("avx512dq")
                    && has!("avx512vl")
                    && has!("avx512vnni")
            }
            Self::AvxVnni => has_avx2 && has!("avxvnni"),
            Self::Avx2 => has_avx2,
        }
    }

    #[cfg(not(has_kernels))]
    pub fn is_available(self) -> bool {
        false
    }
}
