//! The two device programs, as bytecode. Both consult one set of [`Key`]s.

/// "`holder` may open this node". The holder is a cgroup's id, or one of the constants.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Key {
    pub holder: u64,
    pub major: u32,
    pub minor: u32,
}

/// The holder of every node that needs a lease. Any other node is none of our business.
pub const GUARDED: u64 = 0;
/// The holder of the users that pass the fence. The major is 0, and the minor is the uid.
pub const EXEMPT: u64 = u64::MAX;

/// How far below the root the fence looks for a lease above a process.
pub const FENCE_DEPTH: i32 = 32;

/// The program on a lease's cgroup. It knows only that lease, and the kernel requires every
/// program above a process to agree, so a lease within a lease can only narrow.
pub fn lease(set: i32, cgroup: u64) -> Vec<Instruction> {
    let mut code = Code::guarding(set);
    code.load_wide(R0, 0, cgroup);
    code.allow_if_present();
    code.finish()
}

/// The program that admits only the processes of a lease, and exempt users. Without `ancestors`,
/// which older kernels lack, it cannot see that a cgroup inside a job belongs to the job.
pub fn fence(set: i32, ancestors: bool) -> Vec<Instruction> {
    let mut code = Code::guarding(set);
    code.call(GET_CURRENT_CGROUP_ID);
    code.allow_if_present();
    let mut past_the_last = Vec::new();
    for level in (1..=FENCE_DEPTH).filter(|_| ancestors) {
        code.push(MOVE_IMMEDIATE, R1, 0, 0, level);
        code.call(GET_CURRENT_ANCESTOR_CGROUP_ID);
        past_the_last.push(code.jump(JUMP_IF_EQUAL, R0, 0));
        code.allow_if_present();
    }
    code.land(&past_the_last);
    // The uid is the lower half.
    code.call(GET_CURRENT_UID_GID);
    code.push(STORE_WORD, FRAME, R0, KEY_MINOR, 0);
    code.push(STORE_WORD_IMMEDIATE, FRAME, 0, KEY_MAJOR, 0);
    code.load_wide(R0, 0, EXEMPT);
    code.allow_if_present();
    code.finish()
}

/// `struct bpf_insn`.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct Instruction {
    operation: u8,
    registers: u8,
    offset: i16,
    immediate: i32,
}

const R0: u8 = 0;
const R1: u8 = 1;
const R2: u8 = 2;
const R3: u8 = 3;
const FRAME: u8 = 10;

const LOAD_WIDE: u8 = 0x18;
const LOAD_WORD: u8 = 0x61;
const STORE_WORD_IMMEDIATE: u8 = 0x62;
const STORE_WORD: u8 = 0x63;
const STORE_WIDE: u8 = 0x7b;
const ADD: u8 = 0x07;
const AND: u8 = 0x57;
const SHIFT_RIGHT: u8 = 0x77;
const MOVE_IMMEDIATE: u8 = 0xb7;
const MOVE: u8 = 0xbf;
const JUMP_IF_EQUAL: u8 = 0x15;
const JUMP_UNLESS_EQUAL: u8 = 0x55;
const CALL: u8 = 0x85;
const EXIT: u8 = 0x95;
/// As the source of a wide load: the value is a map's descriptor.
const PSEUDO_MAP_FD: u8 = 1;

const MAP_LOOKUP_ELEM: i32 = 1;
const GET_CURRENT_UID_GID: i32 = 15;
const GET_CURRENT_CGROUP_ID: i32 = 80;
const GET_CURRENT_ANCESTOR_CGROUP_ID: i32 = 123;

const DEVCG_DEV_CHAR: i32 = 2;
const DEVCG_ACC_MKNOD: i32 = 1;

// Where the key lies in the frame.
const KEY: i16 = -16;
const KEY_MAJOR: i16 = -8;
const KEY_MINOR: i16 = -4;

struct Code {
    instructions: Vec<Instruction>,
    set: i32,
    /// The jumps that end in "allow".
    allows: Vec<usize>,
}

impl Code {
    /// Allows all but the opening of a guarded node, and leaves that node's numbers in the key.
    fn guarding(set: i32) -> Self {
        let mut code = Self { instructions: Vec::new(), set, allows: Vec::new() };
        // R1 points to three words: access << 16 | type, major, minor.
        code.push(LOAD_WORD, R2, R1, 0, 0);
        code.push(MOVE, R3, R2, 0, 0);
        code.push(AND, R3, 0, 0, 0xffff);
        code.allow_on(JUMP_UNLESS_EQUAL, R3, DEVCG_DEV_CHAR);
        // Container runtimes make nodes, and making one gives no access to it.
        code.push(SHIFT_RIGHT, R2, 0, 0, 16);
        code.allow_on(JUMP_IF_EQUAL, R2, DEVCG_ACC_MKNOD);
        for (from, to) in [(4, KEY_MAJOR), (8, KEY_MINOR)] {
            code.push(LOAD_WORD, R2, R1, from, 0);
            code.push(STORE_WORD, FRAME, R2, to, 0);
        }
        code.load_wide(R0, 0, GUARDED);
        code.look_up();
        code.allow_on(JUMP_IF_EQUAL, R0, 0);
        code
    }

    /// Looks up the key with R0 as its holder. R0 becomes 0 if it is absent.
    fn look_up(&mut self) {
        self.push(STORE_WIDE, FRAME, R0, KEY, 0);
        self.load_wide(R1, PSEUDO_MAP_FD, self.set as u64);
        self.push(MOVE, R2, FRAME, 0, 0);
        self.push(ADD, R2, 0, 0, KEY.into());
        self.call(MAP_LOOKUP_ELEM);
    }

    fn allow_if_present(&mut self) {
        self.look_up();
        self.allow_on(JUMP_UNLESS_EQUAL, R0, 0);
    }

    /// Denies whatever has not been allowed.
    fn finish(mut self) -> Vec<Instruction> {
        self.exit_with(0);
        let allows = std::mem::take(&mut self.allows);
        self.land(&allows);
        self.exit_with(1);
        self.instructions
    }

    fn exit_with(&mut self, verdict: i32) {
        self.push(MOVE_IMMEDIATE, R0, 0, 0, verdict);
        self.push(EXIT, 0, 0, 0, 0);
    }

    fn allow_on(&mut self, condition: u8, register: u8, value: i32) {
        let jump = self.jump(condition, register, value);
        self.allows.push(jump);
    }

    /// A jump whose target `land` fills in.
    fn jump(&mut self, condition: u8, register: u8, value: i32) -> usize {
        self.push(condition, register, 0, 0, value);
        self.instructions.len() - 1
    }

    fn land(&mut self, jumps: &[usize]) {
        for &jump in jumps {
            self.instructions[jump].offset = (self.instructions.len() - jump - 1) as i16;
        }
    }

    fn call(&mut self, helper: i32) {
        self.push(CALL, 0, 0, 0, helper);
    }

    fn load_wide(&mut self, register: u8, kind: u8, value: u64) {
        self.push(LOAD_WIDE, register, kind, 0, value as i32);
        self.push(0, 0, 0, 0, (value >> 32) as i32);
    }

    fn push(&mut self, operation: u8, to: u8, from: u8, offset: i16, immediate: i32) {
        // Two four-bit fields, which C lays out by byte order.
        let registers =
            if cfg!(target_endian = "little") { from << 4 | to } else { to << 4 | from };
        self.instructions.push(Instruction { operation, registers, offset, immediate });
    }
}
