// Carries a state through a sequence, chunk by chunk, and writes the outputs.
//
// A state's value dims do not depend on each other, so blocks divide them. A pair of
// warps takes 16, which are the rows of every product. The two warps divide the chunk's
// tokens, and then the state's key dims. The pairs of a block share only the tile.
#pragma once

#include "gated_delta/state.h"

namespace longtail::gated_delta::scan {

// Before the triangular solve: the state that the chunk began with. After it: the updates.
union Operands {
  RoundedState state;
  struct {
    TokenMatrix plain, decayed_to_end;
  } updates;
};

template <int values>
struct Traits {
  static constexpr int kValues = values;  // value dims of a block
  static constexpr int kPairs = values / kSquare;
  static constexpr int kThreads = 2 * kPairs * mma884::kLanes;
  static constexpr int kBlocksPerHead = kHeadSize / values;
  static_assert(values % kSquare == 0 && kHeadSize % values == 0);

  struct SharedMemory {
    Tile tile;
    Operands operands[kPairs];
    TokenMatrix residuals[kPairs];
  };
};

// What a lane needs of a chunk, besides the tile. It goes straight to registers.
struct LaneInputs {
  Half8 inverse[kChunkVectors], scores[kChunkVectors];  // the rows of its supplied token
  Float4 beta, decay_from_start, decay_to_end;          // of its held tokens
  Half2 values[4];
  float chunk_decay;

  LT_DEVICE void fetch_terms(const ChunkTerms& terms, int supplied_token, int held_token) {
    const auto held = [&](const float* each) {
      return arch::load_global(reinterpret_cast<const Float4*>(each + held_token));
    };
    beta = held(terms.beta);
    decay_from_start = held(terms.decay_from_start);
    decay_to_end = held(terms.decay_to_end);
    chunk_decay = arch::load_global(&terms.decay_from_start[kChunkTokens - 1]);
    LT_UNROLL
    for (int vector = 0; vector < kChunkVectors; ++vector) {
      inverse[vector] = arch::load_global(&terms.inverse[vector][supplied_token]);
      scores[vector] = arch::load_global(&terms.scores[vector][supplied_token]);
    }
  }

  LT_DEVICE void fetch_values(const Half* first, int64_t token_stride, int tokens_left) {
    LT_UNROLL
    for (int column = 0; column < 4; ++column) {
      const Half2* word = reinterpret_cast<const Half2*>(first + column * token_stride);
      values[column] = arch::load_global(word, column < tokens_left);
    }
  }

  LT_DEVICE float value(int held, int column) const {
    return arch::to_float({uint16_t(values[column] >> 16 * held)});
  }
};

template <class Visit>
LT_DEVICE void for_each_element(Visit visit) {
  LT_UNROLL
  for (int held = 0; held < 2; ++held) {
    LT_UNROLL
    for (int column = 0; column < 4; ++column) visit(Square::element(held, column), held, column);
  }
}

// sums += tokens * triangle^T
LT_DEVICE void multiply_triangle(Fragment& sums, const Square& square, const TokenMatrix& tokens,
                                 const Half8 (&triangle)[kChunkVectors]) {
  LT_UNROLL
  for (int vector = 0; vector < kChunkVectors; ++vector) {
    const Half8 row = tokens.load(square.supplied_row(), vector);
    multiply(sums, row.low, triangle[vector].low);
    multiply(sums, row.high, triangle[vector].high);
  }
}

// The tokens after which the state is wanted, or -1.
LT_DEVICE int checkpoint_of(const Params& params, int sequence) {
  const int offset =
      arch::load_constant(params.checkpoint_offsets + sequence, params.checkpoint_state != nullptr);
  return offset > 0 && offset % kCheckpointTokens == 0 ? offset : -1;
}

// Grid: blocks of a head, value heads, sequences.
template <class Block>
LT_KERNEL(Block::kThreads) void gated_delta_scan(Params params) {
  auto& shared = arch::shared_memory<typename Block::SharedMemory>();
  const Index3 block = arch::block_index();
  const int head = block.y, key_head = head / params.group(), sequence = block.z;
  const int start = arch::load_constant(params.query_starts + sequence, true);
  const int end = arch::load_constant(params.query_starts + sequence + 1, true);
  const int checkpoint = checkpoint_of(params, sequence);

  const unsigned thread = arch::thread_index();
  const Square square(thread);
  const int warp = thread / mma884::kLanes, pair = warp / 2, half = warp % 2;
  const int supplied_token = half * kSquare + square.supplied_column();
  const int held_token = half * kSquare + square.first_held_column();
  const int first_value = block.x * Block::kValues + pair * kSquare;
  const int held_value = first_value + first_held_value(square);
  Operands& operands = shared.operands[pair];

  const int64_t state_offset =
      ((int64_t(sequence) * params.value_heads + head) * kHeadSize + first_value) * kHeadSize;
  WarpState state(square, half);
  state.read(params.initial_state + state_offset, params.initial_state != nullptr);

  TileLoader<Block::kThreads> loader(thread);
  LaneInputs inputs{};
  const ChunkTerms* terms =
      params.terms + int64_t(first_slot(sequence, start)) * params.value_heads + head;
  const auto fetch_tile = [&](int first) {
    arch::fetch_ahead(first < end, [&] { loader.fetch(params, key_head, first, end); });
  };
  const auto fetch_inputs = [&](int first) {
    arch::fetch_ahead(first < end, [&] {
      inputs.fetch_values(params.value.row(first + held_token, head) + held_value,
                          params.value.token_stride, end - first - held_token);
      inputs.fetch_terms(*terms, supplied_token, held_token);
    });
    terms += params.value_heads;
  };
  fetch_tile(start);
  fetch_inputs(start);

  LT_NO_UNROLL
  for (int first = start; first < end; first += kChunkTokens) {
    if (first - start == checkpoint) state.write(params.checkpoint_state + state_offset);
    loader.store(shared.tile);
    state.round_into(operands.state);
    arch::block_barrier();  // the tile and the state are ready
    fetch_tile(first + kChunkTokens);

    // What the state recalls for each key and query.
    Fragment residuals, outputs;
    shared.tile.multiply_rows(
        [&](int vector) { return operands.state.load(square.supplied_row(), vector); },
        supplied_token, residuals, outputs);
    for_each_element([&](int element, int held, int column) {
      const float decay = inputs.decay_from_start.at[column];
      residuals[element] =
          inputs.beta.at[column] * (inputs.value(held, column) - decay * residuals[element]);
      outputs[element] *= decay;
    });
    shared.residuals[pair].store(square, held_token, residuals);
    arch::block_barrier();  // the residuals are ready, and the state has been read

    Fragment updates = {};
    multiply_triangle(updates, square, shared.residuals[pair], inputs.inverse);
    operands.updates.plain.store(square, held_token, updates);
    for_each_element([&](int element, int, int column) {
      updates[element] *= inputs.decay_to_end.at[column];
    });
    operands.updates.decayed_to_end.store(square, held_token, updates);
    arch::block_barrier();  // the updates are ready

    multiply_triangle(outputs, square, operands.updates.plain, inputs.scores);
    Half* output = params.output.row(first + held_token, head) + held_value;
    LT_UNROLL
    for (int column = 0; column < 4; ++column) {
      arch::store_global(reinterpret_cast<Half2*>(output + column * params.output.token_stride),
                         arch::pack_halves(params.scale * outputs[Square::element(0, column)],
                                           params.scale * outputs[Square::element(1, column)]),
                         first + held_token + column < end);
    }

    const float chunk_decay = inputs.chunk_decay;
    fetch_inputs(first + kChunkTokens);
    state.advance(chunk_decay, operands.updates.decayed_to_end, shared.tile);
    arch::block_barrier();  // the tile and the updates have been read
  }
  state.write(params.final_state + state_offset);
}

}  // namespace longtail::gated_delta::scan
