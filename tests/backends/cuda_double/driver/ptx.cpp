// Interprets the inline PTX that kernels use. The layouts of fragments are written as NVIDIA's PTX ISA gives them.
#include <array>
#include <bit>
#include <cctype>
#include <cstring>
#include <map>
#include <vector>

#include "ptx.h"

extern "C" void __asan_loadN_noabort(uintptr_t address, size_t bytes);
extern "C" void __asan_storeN_noabort(uintptr_t address, size_t bytes);

namespace fibers {
namespace {

// An instruction's name, and for each of its arguments the numbers in it: those of operands, or a literal.
struct Statement {
  std::string name;
  std::vector<std::vector<unsigned>> arguments;
};

const Statement& parse(const char* text) {
  static std::map<std::string, Statement, std::less<>> known;
  if (auto found = known.find(text); found != known.end()) return found->second;
  Statement& statement = known[text];
  statement.name.assign(text, strcspn(text, " ;"));
  bool is_in_braces = false;
  for (char* at = const_cast<char*>(text) + statement.name.size(); *at;) {
    if (*at == '{' || (isdigit(*at) && !is_in_braces)) statement.arguments.emplace_back();
    is_in_braces = *at == '{' || (is_in_braces && *at != '}');
    if (isdigit(*at)) statement.arguments.back().push_back(strtoul(at, &at, 10));
    else ++at;
  }
  return statement;
}

// What each thread shows its warp. Two sets take turns, since a lane may be one instruction ahead of the others.
using Registers = std::array<uint32_t, 6>;
Registers shown[2][kMaxThreadsPerBlock];
bool turn[kMaxThreadsPerBlock];

const Registers* show_to_warp(const Registers& own, int line) {
  unsigned thread = thread_number();
  Registers* all = shown[turn[thread] ^= true];
  all[thread] = own;
  meet_warp(line);
  return all + thread / kWarpSize * kWarpSize;
}

uintptr_t aligned(const void* pointer, size_t bytes, int line) {
  if (uintptr_t(pointer) % bytes) fail(kMisalignedAddress, "misaligned access on line %d", line);
  return uintptr_t(pointer);
}

// Lanes 8m to 8m + 7 give the rows of matrix m, and each four consecutive lanes receive one row.
void load_matrices(const Statement& statement, const Operand* operands, bool is_transposed, int line) {
  uint32_t address = operands[statement.arguments[1][0]].bits;
  __asan_loadN_noabort(aligned(shared_pointer(address), 16, line), 16);
  Registers row = {};
  memcpy(row.data(), shared_pointer(address), 16);
  const Registers* rows = show_to_warp(row, line);
  unsigned lane = thread_number() % kWarpSize;
  for (unsigned matrix = 0; matrix < 4; ++matrix) {
    uint16_t received[2];
    for (unsigned i = 0; i < 2; ++i) {
      unsigned r = lane / 4, c = lane % 4 * 2 + i;
      if (is_transposed) std::swap(r, c);
      received[i] = rows[8 * matrix + r][c / 2] >> c % 2 * 16;
    }
    memcpy(operands[statement.arguments[0][matrix]].output, received, sizeof received);
  }
}

void multiply(const Statement& statement, const Operand* operands, unsigned depth, bool is_bfloat, int line) {
  const auto &d = statement.arguments[0], &a = statement.arguments[1], &b = statement.arguments[2];
  Registers own = {};
  for (size_t i = 0; i < a.size(); ++i) own[i] = operands[a[i]].bits;
  for (size_t i = 0; i < b.size(); ++i) own[4 + i] = operands[b[i]].bits;
  const Registers* lanes = show_to_warp(own, line);
  auto element = [&](unsigned lane, unsigned first_register, unsigned i) {
    uint16_t bits = lanes[lane][first_register + i / 2] >> i % 2 * 16;
    return is_bfloat ? std::bit_cast<float>(uint32_t(bits) << 16) : float(std::bit_cast<_Float16>(bits));
  };

  // The lane that comes first unpacks both matrices for its warp.
  static float left[16][16], right[16][8];
  static Registers unpacked[kWarpSize];
  static unsigned unpacked_as;
  if (unpacked_as != depth + is_bfloat || memcmp(unpacked, lanes, sizeof unpacked)) {
    unpacked_as = depth + is_bfloat;
    memcpy(unpacked, lanes, sizeof unpacked);
    for (unsigned lane = 0; lane < kWarpSize; ++lane) {
      unsigned group = lane >> 2, member = lane % 4;
      for (unsigned i = 0; i < depth / 2; ++i) {
        bool is_upper = i < 2 || (4 <= i && i < 6);
        left[is_upper ? group : group + 8][member * 2 + (i & 1) + (i >= 4 ? 8 : 0)] = element(lane, 0, i);
      }
      for (unsigned i = 0; i < depth / 4; ++i) right[member * 2 + (i & 1) + (i >= 2 ? 8 : 0)][group] = element(lane, 4, i);
    }
  }
  unsigned lane = thread_number() % kWarpSize;
  for (unsigned i = 0; i < 4; ++i) {
    unsigned row = (lane >> 2) + (i >= 2 ? 8 : 0), column = lane % 4 * 2 + (i & 1);
    float sum = *static_cast<float*>(operands[statement.arguments[3][i]].output);
    for (unsigned k = 0; k < depth; ++k) sum += left[row][k] * right[k][column];
    *static_cast<float*>(operands[d[i]].output) = sum;
  }
}

int32_t byte_of(uint32_t word, unsigned i, bool is_signed) {
  return is_signed ? int8_t(word >> 8 * i) : uint8_t(word >> 8 * i);
}

// mma.m16n8k32. Without .satfinite, its sums wrap.
void multiply_bytes(const Statement& statement, const Operand* operands, bool is_a_signed, bool is_b_signed, int line) {
  const auto &d = statement.arguments[0], &a = statement.arguments[1], &b = statement.arguments[2];
  Registers own = {};
  for (size_t i = 0; i < 4; ++i) own[i] = operands[a[i]].bits;
  for (size_t i = 0; i < 2; ++i) own[4 + i] = operands[b[i]].bits;
  const Registers* lanes = show_to_warp(own, line);
  unsigned group = thread_number() % kWarpSize >> 2, own_member = thread_number() % 4;

  // This lane needs the rows of A that its group holds, and the columns of B that two other groups hold.
  int32_t rows[2][32], columns[2][32];
  for (unsigned member = 0; member < 4; ++member) {
    for (unsigned i = 0; i < 16; ++i) {
      bool is_upper = i < 4 || (8 <= i && i < 12);
      uint32_t word = lanes[group * 4 + member][i / 4];
      rows[is_upper ? 0 : 1][member * 4 + (i & 3) + (i >= 8 ? 16 : 0)] = byte_of(word, i % 4, is_a_signed);
    }
    for (unsigned column = 0; column < 2; ++column) {
      for (unsigned i = 0; i < 8; ++i) {
        uint32_t word = lanes[(own_member * 2 + column) * 4 + member][4 + i / 4];
        columns[column][member * 4 + (i & 3) + (i >= 4 ? 16 : 0)] = byte_of(word, i % 4, is_b_signed);
      }
    }
  }
  for (unsigned i = 0; i < 4; ++i) {
    uint32_t sum = *static_cast<uint32_t*>(operands[statement.arguments[3][i]].output);
    for (unsigned k = 0; k < 32; ++k) sum += rows[i >= 2][k] * columns[i & 1][k];
    *static_cast<uint32_t*>(operands[d[i]].output) = sum;
  }
}

void dot_bytes(const Statement& statement, const Operand* operands, bool is_a_signed, bool is_b_signed) {
  auto operand = [&](int i) -> const Operand& { return operands[statement.arguments[i][0]]; };
  uint32_t sum = *static_cast<uint32_t*>(operand(3).output);
  for (unsigned i = 0; i < 4; ++i) sum += byte_of(operand(1).bits, i, is_a_signed) * byte_of(operand(2).bits, i, is_b_signed);
  *static_cast<uint32_t*>(operand(0).output) = sum;
}

// A copy spoils its destination when it starts, and lands only when its thread waits.
struct Copy {
  char* to;
  const void* from;
  size_t bytes;
  // How many groups its thread has committed since it started. The first of those is its own.
  unsigned age = 0;
};
std::vector<Copy> copies[kMaxThreadsPerBlock];

void start_copy(const Statement& statement, const Operand* operands, int line) {
  const auto& arguments = statement.arguments;
  auto from = reinterpret_cast<const void*>(operands[arguments[1][0]].bits);
  Copy copy = {shared_pointer(operands[arguments[0][0]].bits), from, arguments[2][0]};
  __asan_loadN_noabort(aligned(copy.from, copy.bytes, line), copy.bytes);
  __asan_storeN_noabort(aligned(copy.to, copy.bytes, line), copy.bytes);
  memset(copy.to, kPoison, copy.bytes);
  copies[thread_number()].push_back(copy);
}

void commit_copies() {
  for (Copy& copy : copies[thread_number()]) ++copy.age;
}

// The most recent groups may stay pending, and so does what is in no group yet.
void finish_copies(unsigned pending_groups) {
  std::erase_if(copies[thread_number()], [&](const Copy& copy) {
    return copy.age > pending_groups && memcpy(copy.to, copy.from, copy.bytes);
  });
}

}  // namespace

void forget_copies() {
  for (auto& pending : copies) pending.clear();
  memset(turn, 0, sizeof turn);
}

void run_ptx(const char* text, const Operand* operands, int line) {
  const Statement& statement = parse(text);
  const std::string& name = statement.name;
  if (name == "ldmatrix.sync.aligned.m8n8.x4.shared.b16") load_matrices(statement, operands, false, line);
  else if (name == "ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16") load_matrices(statement, operands, true, line);
  else if (name == "mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32") multiply(statement, operands, 8, false, line);
  else if (name == "mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32") multiply(statement, operands, 16, false, line);
  else if (name == "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32") multiply(statement, operands, 16, true, line);
  else if (name.starts_with("mma.sync.aligned.m16n8k32.row.col.s32.") && name.ends_with("8.s32"))
    multiply_bytes(statement, operands, name.find(".s32.s8.") != name.npos, name.ends_with(".s8.s32"), line);
  else if (name.starts_with("dp4a.")) dot_bytes(statement, operands, name.starts_with("dp4a.s32"), name.ends_with(".s32"));
  else if (name == "cp.async.cg.shared.global" || name == "cp.async.ca.shared.global") start_copy(statement, operands, line);
  else if (name == "cp.async.commit_group") commit_copies();
  else if (name == "cp.async.wait_all") commit_copies(), finish_copies(0);
  else if (name == "cp.async.wait_group") finish_copies(statement.arguments[0][0]);
  else fail(kIllegalInstruction, "the double does not know %s, on line %d", name.c_str(), line);
}

}  // namespace fibers
