"""Operations and math functions that generated source defines for itself, written in the IR."""
