// One sentence for an op, or failing that for its dialect.

const DIALECTS = {
  aten: "ATen is PyTorch's set of tensor operations. Every module comes down to these.",
  torch: "The torch dialect spells PyTorch's ops and types in MLIR.",
  torch_c: "Converts between the torch dialect's types and MLIR's own.",
  linalg: "linalg describes loop nests over tensors by their access pattern, so they can be fused and tiled.",
  iree_linalg_ext: "IREE's structured ops that linalg lacks, such as sort, scatter and attention.",
  iree_encoding: "Marks a tensor to be stored in a layout that the target chooses later.",
  iree_tensor_ext: "Moves tensors between a kernel and its buffers.",
  iree_codegen: "IREE's choices for generating a kernel's code: tile sizes and strategy.",
  tensor: "The tensor dialect makes, reshapes and slices immutable tensors.",
  arith: "arith is integer and floating-point arithmetic on scalars and vectors.",
  math: "math has functions beyond arithmetic: exp, log, sqrt, tanh.",
  func: "func defines and calls functions.",
  scf: "scf is structured control flow: loops and conditionals that keep their shape.",
  cf: "cf is unstructured control flow: branches between blocks.",
  affine: "affine is index arithmetic that the compiler can reason about exactly.",
  vector: "vector ops work on short fixed-size arrays, and become SIMD instructions.",
  memref: "A memref is a buffer in memory. Unlike a tensor, it can be written to.",
  bufferization: "bufferization is the border between immutable tensors and buffers.",
  flow: "flow splits the program into dispatches, the kernels that a device runs.",
  stream: "stream schedules dispatches, and plans the memory that they read and write.",
  hal: "hal is IREE's interface to devices: buffers, executables, command buffers, fences.",
  vm: "vm is the bytecode that the host runs to drive the device.",
  vmvx: "vmvx is IREE's portable set of microkernels, run by an interpreter.",
  util: "util holds IREE's functions, globals and hints that every stage shares.",
  gpu: "gpu is the model that GPUs share: threads, workgroups and barriers.",
  llvm: "The llvm dialect mirrors LLVM IR, the last form before machine code.",
  spirv: "SPIR-V is the form in which a Vulkan driver takes a kernel.",
};

const OPS = {
  "aten.addmm": "bias + a @ b. This is what a Linear layer runs.",
  "aten.mm": "A matrix product.",
  "aten.bmm": "A matrix product for each item of a batch.",
  "aten.convolution": "Any convolution. Its arguments give stride, padding, dilation and groups.",
  "aten.t": "Swaps a matrix's two dimensions. No data moves.",
  "aten.view": "The same elements in another shape. No data moves.",
  "aten.permute": "Reorders dimensions. No data moves.",
  "aten.expand": "Repeats dimensions of size 1 without copying.",
  "aten.relu": "max(x, 0) for each element.",
  "aten.embedding": "Looks up one row of a table for each index.",
  "aten._softmax": "exp(x) / sum(exp(x)) along one dimension.",
  "aten._to_copy": "A copy with another dtype or on another device.",
  "aten.native_layer_norm": "Normalises the last dimensions to mean 0 and variance 1, then scales and shifts.",
  "aten.native_batch_norm": "Normalises each channel by batch or running statistics, then scales and shifts.",
  "aten.threshold_backward": "ReLU's gradient: passes it only where the input was positive.",
  "torch.constant": "A Python constant, such as a dimension or a stride, as a value.",
  "torch.prim.ListConstruct": "Builds a list argument from its items.",
  "torch.operator": "An op that the torch dialect has no definition for, called by its name.",
  "linalg.generic": "A loop nest: indexing_maps say which elements each step touches, the body what it computes.",
  "linalg.matmul": "outs += a @ b. The result starts from outs, which is why a fill comes first.",
  "linalg.batch_matmul": "outs += a @ b for each item of a batch.",
  "linalg.mmt4d": "A matrix product of operands packed into tiles that fit the vector registers.",
  "linalg.conv_2d_nchw_fchw": "A convolution of a batch-channel-height-width image, added to outs.",
  "linalg.fill": "Sets every element to one value, usually the zero that a sum starts from.",
  "linalg.pack": "Rearranges a tensor into tiles, so that a kernel reads memory in order.",
  "linalg.unpack": "Turns tiles back into a plain tensor.",
  "linalg.transpose": "Copies a tensor with its dimensions reordered.",
  "linalg.yield": "The value that one step of the enclosing loop nest writes.",
  "linalg.index": "The present index of one loop of the enclosing nest.",
  "tensor.empty": "A shape with no contents, for an op to write its result into.",
  "tensor.pad": "Surrounds a tensor with a border of one value.",
  "tensor.expand_shape": "Splits dimensions. No data moves.",
  "tensor.collapse_shape": "Merges neighbouring dimensions. No data moves.",
  "arith.constant": "A value known at compile time.",
  "arith.select": "Chooses one of two values by a condition, with no branch.",
  "arith.cmpf": "Compares floats. A predicate that starts with u is also true for NaN.",
  "scf.for": "A counted loop. iter_args carry values from one step to the next.",
  "scf.forall": "A loop whose steps may all run at once.",
  "memref.alloc": "Takes a buffer from the heap.",
  "flow.dispatch": "Runs one kernel. The ops inside were fused, so their intermediates need no buffer.",
  "flow.executable": "The code of one kernel, apart from the program that calls it.",
  "stream.executable": "The code of one kernel, which now reads and writes buffers.",
  "stream.cmd.execute": "A batch of commands that the device runs with no help from the host.",
  "stream.cmd.concurrent": "Commands that do not depend on each other, and may overlap.",
  "stream.cmd.dispatch": "Runs one kernel on ranges of buffers: ro is read, wo is written.",
  "stream.resource.alloca": "Reserves device memory, in order with the work in the queue.",
  "stream.resource.dealloca": "Gives memory back once the work before it is done.",
  "stream.timepoint.await": "Waits for asynchronous work to finish.",
  "hal.tensor.import": "Takes a caller's buffer as a tensor.",
  "hal.tensor.export": "Hands a tensor back to the caller as a buffer.",
  "hal.executable": "One or more kernels, compiled for the device.",
  "hal.command_buffer.dispatch": "Records the launch of a kernel over a grid of workgroups.",
  "hal.command_buffer.execution_barrier": "Later commands wait for the earlier ones.",
  "hal.device.queue.execute": "Submits a command buffer to the device.",
  "hal.interface.binding.subspan": "One of the buffers that this kernel was launched with.",
  "vm.call": "Calls a function, often one of the runtime's.",
  "vm.import": "A function that the runtime must provide.",
  "spirv.AccessChain": "The address of one element inside a buffer.",
};

/** @type {[RegExp, string][]} */
const INSTRUCTIONS = [
  [/^getelementptr/, "Computes an address. It reads no memory."],
  [/^phi$/, "Takes the value that belongs to the block from which control came."],
  [/^(?:shufflevector|v?(?:shuf|perm|unpck))/, "Rearranges the lanes of vectors."],
  [/^(?:v?p?broadcast|dup$)/, "Copies one value into every lane of a vector."],
  [/^(?:vfn?m(?:add|sub)|fmla)/, "A fused multiply and add, the inner step of a matrix product."],
  [/^v?(?:add|sub|mul|div|max|min)p[sd]$/, "Arithmetic on every lane of a vector at once."],
  [/^(?:load$|store$|v?mov|ld[rp]|st[rp])/, "Moves data between registers and memory."],
  [/^(?:br$|j[a-z]+$|b\.)/, "A branch."],
];

export function explain(op, language) {
  if (language === "llvm" || language === "asm") {
    const fallback = language === "asm" ? "A machine instruction." : "An instruction of LLVM IR.";
    return INSTRUCTIONS.find(([pattern]) => pattern.test(op))?.[1] ?? fallback;
  }
  const parts = op.replace("::", ".").replace(/^torch\.aten\./, "aten.").split(".");
  for (let length = parts.length; length > 1; length--) {
    const name = parts.slice(0, length).join(".");
    if (Object.hasOwn(OPS, name)) return OPS[name];
  }
  return Object.hasOwn(DIALECTS, parts[0]) ? DIALECTS[parts[0]] : "";
}
