func.func @collatz(%start: i64) -> i64 {
  %zero = arith.constant 0 : i64
  %one = arith.constant 1 : i64
  %three = arith.constant 3 : i64
  %end:2 = scf.while (%n = %start, %steps = %zero) : (i64, i64) -> (i64, i64) {
    %more = arith.cmpi ne, %n, %one : i64
    scf.condition(%more) %n, %steps : i64, i64
  } do {
  ^bb0(%m: i64, %count: i64):
    %odd = arith.trunci %m : i64 to i1
    %next = scf.if %odd -> i64 {
      %tripled = arith.muli %m, %three : i64
      %up = arith.addi %tripled, %one : i64
      scf.yield %up : i64
    } else {
      %half = arith.shrui %m, %one : i64
      scf.yield %half : i64
    }
    %later = arith.addi %count, %one : i64
    scf.yield %next, %later : i64, i64
  }
  return %end#1 : i64
}
