// What the gated-delta kernels take.
//
// Each value head has a state S of [value dims, key dims]. Token t computes
//   S *= exp(g);  u = beta * (v - S k);  S += u k^T;  output = scale * S q.
// Within a chunk, the updates u depend on each other through one triangular system.
// prepare.h inverts it for all chunks at once. scan.h then carries S through them.
#pragma once

#include "arch/types.h"

namespace longtail::gated_delta {

constexpr int kHeadSize = 128;
constexpr int kChunkTokens = 32;
// Upstream's chunk. Its prefix cache asks for states at multiples of this only.
constexpr int kCheckpointTokens = 64;
static_assert(kCheckpointTokens % kChunkTokens == 0);

// A chunk is a run of tokens here, so a Half8 is called a vector.
constexpr int kVectorHalves = sizeof(Half8) / sizeof(Half);
constexpr int kHeadVectors = kHeadSize / kVectorHalves;
constexpr int kChunkVectors = kChunkTokens / kVectorHalves;

struct alignas(16) Float4 {
  float at[4];
};

// [tokens, heads, kHeadSize]
struct Heads {
  Half* data;
  int64_t token_stride, head_stride;

  LT_ANYWHERE Half* row(int token, int head) const {
    return data + token * token_stride + head * head_stride;
  }
};

// What the scan needs for one chunk and one value head. decay(j, i) is the product of
// exp(g) over the tokens after j, up to i. The matrices are lower triangular, and
// element (i, j) is in vector [j / 8][i].
struct ChunkTerms {
  // The inverse of the identity plus beta_i decay(j, i) k_i.k_j below the diagonal.
  Half8 inverse[kChunkVectors][kChunkTokens];
  Half8 scores[kChunkVectors][kChunkTokens];  // decay(j, i) q_i.k_j
  float beta[kChunkTokens];
  float decay_from_start[kChunkTokens];
  float decay_to_end[kChunkTokens];
};

struct Params {
  Heads output, query, key, value;
  const float *log_decay, *beta;  // [tokens, value heads]
  const int32_t* query_starts;    // [sequences + 1]

  // Each is [sequences, value heads, value dims, key dims].
  const float* initial_state;  // or null, for zeros
  float* final_state;
  float* checkpoint_state;            // or null
  const int32_t* checkpoint_offsets;  // [sequences], given with checkpoint_state

  int tokens, sequences, key_heads, value_heads;
  float scale;
  ChunkTerms* terms;  // scratch: [chunk slots, value heads]

  // Neighbouring value heads share a key head.
  LT_ANYWHERE int group() const { return value_heads / key_heads; }
};

// Where a sequence's chunks begin in the scratch. A spare slot for each sequence holds
// its ragged end, so no sum over the earlier sequences is needed.
LT_ANYWHERE constexpr int first_slot(int sequence, int first_token) {
  return first_token / kChunkTokens + sequence;
}

}  // namespace longtail::gated_delta
