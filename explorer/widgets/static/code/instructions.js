// A line of help for the common instructions of LLVM IR, of each processor and of two GPUs.

/** The first that matches. @type {[RegExp, string][]} */
const INSTRUCTIONS = [
  [/^getelementptr/, "Computes an address. It reads no memory."],
  [/^phi$/, "Takes the value that belongs to the block from which control came."],
  [/^vseti?vl/, "Sets how many elements the vector instructions after it work on, and how wide each is."],
  [/^local\.get$/, "Pushes a local variable, WebAssembly's stand-in for a register, on the stack."],
  [/^local\.(?:set|tee)$/, "Writes the top of the stack to a local variable. tee also leaves it there."],
  [/^(?:block|loop|end_\w+|end)$/, "Marks a region that a branch may leave, or repeat if it is a loop."],
  [/^(?:s_waitcnt|s_delay_alu|s_wait_)/, "Waits until an earlier load or result is ready."],
  [/^(?:bar\.|s_barrier)/, "Waits until every thread of the workgroup has come this far."],
  [/^vzeroupper$/, "Clears the upper halves of the vector registers, which would slow older code."],
  [/^(?:lea[lq]?|adrp?|auipc)$/, "Computes an address. It reads no memory."],
  [/^(?:shufflevector|v?p?(?:shuf|perm|unpck|blend|alignr?)|zip|uzp|trn|ext$|tbl|rev\d|vslide|vrgather|\w+\.shuffle)/, "Rearranges the lanes of vectors."],
  [/^(?:v?p?(?:extr|ins[er])|extractelement|insertelement|\w+\.(?:extract|replace)_lane|vf?mv\.(?:[fx]\.s|s\.[fx]))/, "Moves a lane, or a part of a vector, out of it or into it."],
  [/^(?:vp?broadcast|dup$|ld1r$|vf?mv\.v\.[fxi]|\w+\.\w*splat)/, "Copies one value into every lane of a vector."],
  [/^(?:v?fn?m(?:add|sub|acc|sac)|fml[as]|fma\.|v_(?:dual_)?fma)/, "A fused multiply and add, the inner step of a matrix product."],
  [/^(?:vp?gather|vlu?[ox]ei)/, "Loads each lane of a vector from an address of its own."],
  [/^(?:v?cvt|[su]cvtf|v?fn?w?cvt|sxt|uxt|mov[sz][bwl][wlq]|cltq|[sz]ext|fp(?:ext|trunc)|[su]itofp|\w+\.(?:convert|trunc|extend|wrap))/, "Converts to another type or width."],
  [/^v?(?:add|sub|mul|div|max|min|sqrt)s[sd]$/, "Arithmetic on one float. The other lanes of the register are idle."],
  [/^(?:v?(?:add|sub|mul|div|max|min|sqrt)p[sd]$|vf(?:add|r?sub|mul|r?div|max|min|sqrt|neg|abs)|f\d+x\d\.(?:add|sub|mul|div|p?max|p?min|sqrt|neg|abs))/, "Arithmetic on every lane of a vector at once."],
  [/^(?:vf?red|fadd[pv]|fmax(?:nm)?[pv])/, "Combines the lanes of a vector with each other."],
  [/^(?:f(?:32\.|64\.)?(?:add|sub|mul|div|max|min|sqrt|neg|abs)|v_(?:dual_)?(?:add|sub|mul|max|min)_f|(?:add|sub|mul|div|max|min)\.(?:\w+\.)*f\d)/, "Arithmetic on floats."],
  [/^(?:[ifv]?p?cmp|v?u?comis|test|tst|cmn|fcm|vm[fs](?:eq|ne|l[te]|g[te])|slt|f(?:eq|lt|le)\.|setp|[sv]_cmp|\w+\.(?:eqz?|ne|[lg][te])(?:_[su])?$)/, "Compares two values."],
  [/^(?:cmov|f?csel|cs(?:et|inc)|bsl|bi[tf]$|vf?merge|(?:\w+\.)?(?:bit)?select|selp|v_cndmask)/, "Chooses one of two values by a condition, with no branch."],
  [/^(?:load$|ld|l[bhwd]u?$|fl[wd]$|vl(?:s?e\d|\dre?)|\w+[._]load)/, "Reads from memory into registers."],
  [/^(?:store$|st[rpu1-4.]|s[bhwd]$|fs[wd]$|vs(?:s?e\d|\dr)|\w+[._]store)/, "Writes registers to memory."],
  [/^(?:push|pop)/, "Saves a register on the stack, or takes it back."],
  [/^(?:li|lui|mov[ikz]|\w+\.const)$/, "Makes a constant."],
  [/^(?:v?mov|fmov|f?mv|vmv|kmov|[sv]_(?:dual_)?mov)/, "Copies a value, between registers or to or from memory."],
  [/^(?:retq?|return|s_endpgm)$/, "Returns to the caller."],
  [/^(?:call|blr?$|jalr?$)/, "Calls a function."],
  [/^(?:br(?:_if|a)?$|j[a-z]*$|b$|b\.|b(?:eq|ne|l[te]|g[te])|[ct]bn?z|s_c?branch)/, "A branch."],
  [/^(?:\w+\.|[sv]_|v?p?)(?:and|or|xor|eor|not|ternlog|bic)/, "Logic on bits. A register xored with itself becomes zero."],
  [/^(?:\w+\.|[sv]_|v?p?)(?:s[ha][lr]|s[lr][la]|ls[lr]|asr|[la]sh[lr])/, "Shifts bits: a multiplication or a division by a power of two."],
  [/^(?:\w+\.|[sv]_|v?p?)(?:add|sub|i?mul|m(?:ad|sub)|inc|dec|neg|[siu]?div|[su]?rem|min|max)/, "Arithmetic on integers, most often on an index or an address."],
];

export function explainInstruction(op, language) {
  const fallback = language === "llvm" ? "An instruction of LLVM IR." : "A machine instruction.";
  return INSTRUCTIONS.find(([pattern]) => pattern.test(op))?.[1] ?? fallback;
}
