% A made-up grid with a tap, a phase shift, a shunt, and parts that are out of service.
function mpc = four_buses
mpc.version = '2';
mpc.baseMVA = 50;

%	bus	type	Pd	Qd	Gs	Bs	area	Vm	Va	baseKV	zone	Vmax	Vmin
mpc.bus = [
	10	3	0	0	0	0	1	1	0	110	1	1.05	0.95;
	7	2	20	5	0	0	1	1	0	110	1	1.05	0.95;
	30	1	60	25	2	8	1	1	0	110	1	1.05	0.95;
	41	1	35	10	0	0	1	1	0	110	1	1.05	0.95;
	99	4	500	0	0	0	1	1	0	110	1	1.05	0.95;
];

%	bus	Pg	Qg	Qmax	Qmin	Vg	mBase	status	Pmax	Pmin
mpc.gen = [
	10	0	0	60	-60	1	50	1	150	0;
	41	0	0	60	-60	1	50	0	150	0;
	7	0	0	50	-50	1	50	1	90	10;
];

%	model	startup	shutdown	n	coefficients
mpc.gencost = [
	2	0	0	3	0.02	10	5;
	2	0	0	3	0	0.1	0;
	2	0	0	2	30	7	0;
];

%	from	to	r	x	b	rateA	rateB	rateC	ratio	angle	status	angmin	angmax
mpc.branch = [
	10	7	0.01	0.06	0.03	40	0	0	0	0	1	-30	30;
	10	30	0.02	0.10	0.02	45	0	0	0.98	2	1	-30	30;
	7	30	0.015	0.08	0.02	0	0	0	0	0	1	-360	360;
	7	41	0.02	0.09	0.01	60	0	0	0	0	1	0	0;
	30	41	0.001	0.001	0	60	0	0	0	0	0	-30	30;
	41	99	0.02	0.09	0.01	60	0	0	0	0	1	-30	30;
];
