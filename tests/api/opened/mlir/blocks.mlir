func.func @sum_to(%n: i32) -> i32 {
  %zero = arith.constant 0 : i32
  %one = arith.constant 1 : i32
  cf.br ^test(%zero, %zero : i32, i32)
^done:
  return %sum : i32
^test(%i: i32, %sum: i32):
  %more = arith.cmpi slt, %i, %n : i32
  cf.cond_br %more, ^body, ^done
^body:
  %total = arith.addi %sum, %i : i32
  %next = arith.addi %i, %one : i32
  cf.br ^test(%next, %total : i32, i32)
}
