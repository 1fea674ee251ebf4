"""CPU kernels: functions of arrays and scalars that check nothing and allocate nothing."""
