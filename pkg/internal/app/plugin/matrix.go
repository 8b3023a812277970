package plugin

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net"
	"slices"
	"strings"
	"sync"

	corev1 "k8s.io/api/core/v1"

	"github.com/sluice-proxy/sluice/pkg/internal/app/probing"
	"github.com/sluice-proxy/sluice/pkg/internal/ops/report"
)

// Matrix is the report of `kubectl sluice check`.
type Matrix struct {
	Rows []Row `json:"rows"`
	// Silent names the nodes whose probe pods did not start or did not answer.
	Silent []Silence `json:"silent"`
}

// Row is what one client found in one IP family.
type Row struct {
	Node string `json:"node"`
	// Client is "pod" or "host".
	Client  string   `json:"client"`
	Family  string   `json:"family"`
	Results []Result `json:"results"`
}

// Result is that of one check.
type Result struct {
	Check string `json:"check"`
	// Outcome is "ok", "FAILED", "-" for a check that does not apply, or "off" for a feature that a proxy need not have.
	Outcome string `json:"outcome"`
	Error   string `json:"error,omitempty"`

	probe probing.Probe
}

const (
	passed, failed, skipped, off = "ok", "FAILED", "-", "off"
	// largeStream takes many TCP segments on any link, and largeDatagram takes several IP fragments on most.
	largeStream, largeDatagram = 1 << 20, 12000
)

// plan lists the checks of one client. Unless the name says otherwise, the server is on the next node.
func (s *stage) plan(own, next *site, family corev1.IPFamily, onHost bool) []Result {
	var balancers, nodeAddresses []string
	for _, ingress := range next.service.Status.LoadBalancer.Ingress {
		balancers = append(balancers, ingress.IP)
	}
	for _, address := range next.node.Status.Addresses {
		if address.Type == corev1.NodeInternalIP {
			nodeAddresses = append(nodeAddresses, address.Address)
		}
	}
	at := func(kind probing.Kind, addresses []string, port int32, size int) probing.Probe {
		if address := inFamily(addresses, family); address != "" && port != 0 {
			return probing.Probe{Kind: kind, To: net.JoinHostPort(address, fmt.Sprint(port)), Size: size}
		}
		return probing.Probe{}
	}
	clusterIPs := next.service.Spec.ClusterIPs
	var localhost probing.Probe
	if onHost {
		localhost = at(probing.TCP, []string{"127.0.0.1", "::1"}, next.service.Spec.Ports[0].NodePort, 1)
		localhost.Once = true
	}
	return []Result{
		{Check: "CLUSTER-IP", probe: at(probing.TCP, clusterIPs, servicePort, 1)},
		{Check: "UDP", probe: at(probing.UDP, clusterIPs, servicePort, 1)},
		{Check: "SAME-NODE", probe: at(probing.TCP, own.service.Spec.ClusterIPs, servicePort, 1)},
		// This dials the next node's address with the NodePort of the client's own node's Service, so the next node
		// must forward the connection back.
		{Check: "NODEPORT", probe: at(probing.TCP, nodeAddresses, own.service.Spec.Ports[0].NodePort, 1)},
		{Check: "LOCALHOST", probe: localhost},
		{Check: "EXTERNAL-IP", probe: at(probing.TCP, next.service.Spec.ExternalIPs, servicePort, 1)},
		{Check: "BALANCER", probe: at(probing.TCP, balancers, servicePort, 1)},
		{Check: "REFUSAL", probe: at(probing.Refusal, s.empty.Spec.ClusterIPs, servicePort, 0)},
		{
			Check: "DNS", probe: probing.Probe{
				Kind: probing.Lookup, To: next.service.Name, Want: inFamily(clusterIPs, family),
			},
		},
		{Check: "LARGE-TCP", probe: at(probing.TCP, clusterIPs, servicePort, largeStream)},
		{Check: "LARGE-UDP", probe: at(probing.UDP, clusterIPs, servicePort, largeDatagram)},
	}
}

func inFamily(addresses []string, family corev1.IPFamily) string {
	for _, address := range addresses {
		if strings.Contains(address, ":") == (family == corev1.IPv6Protocol) {
			return address
		}
	}
	return ""
}

// probe runs every client at once.
func (s *stage) probe(ctx context.Context) *Matrix {
	matrix := &Matrix{Rows: []Row{}, Silent: []Silence{}}
	var running []*site
	for _, site := range s.sites {
		if isRunning(site.server) {
			running = append(running, site)
		} else {
			matrix.Silent = addSilence(matrix.Silent, site.node.Name,
				errors.New("the probe pod did not start: "+whyNotRunning(site.server)))
		}
	}
	rows, errs := make([][]Row, 2*len(running)), make([]error, 2*len(running))
	var clients sync.WaitGroup
	for i := range rows {
		clients.Go(func() { rows[i], errs[i] = s.probeFrom(ctx, running[i/2], running[(i/2+1)%len(running)], i%2 == 1) })
	}
	clients.Wait()
	for i := range rows {
		matrix.Rows = append(matrix.Rows, rows[i]...)
		if errs[i] != nil {
			matrix.Silent = addSilence(matrix.Silent, running[i/2].node.Name, errs[i])
		}
	}
	return matrix
}

func (s *stage) probeFrom(ctx context.Context, own, next *site, onHost bool) (rows []Row, err error) {
	client, pod := "pod", own.server
	if onHost {
		client, pod = "host", own.onHost
	}
	plan := probing.Plan{RetryFor: s.timeout / 2}
	var pending []*Result
	for _, family := range s.empty.Spec.IPFamilies {
		row := Row{Node: own.node.Name, Client: client, Family: string(family), Results: s.plan(own, next, family, onHost)}
		for i := range row.Results {
			result := &row.Results[i]
			result.Outcome = skipped
			if result.probe.Kind != "" {
				plan.Probes, pending = append(plan.Probes, result.probe), append(pending, result)
			}
		}
		rows = append(rows, row)
	}
	text, _ := json.Marshal(plan) // it holds only text and numbers
	one := &fleet{cluster: s.cluster, timeout: s.timeout, members: []member{memberFor(own.node.Name, pod)}}
	answers, silences := ask[[]string](ctx, one, []string{"sluice", "check-agent", "try", string(text)})
	if len(silences) > 0 {
		return nil, errors.New(silences[0].Error)
	}
	if faults := answers[0].report; len(faults) != len(pending) {
		return nil, fmt.Errorf("the probe pod gave %d results for %d probes", len(faults), len(pending))
	}
	for i, result := range pending {
		result.Error = answers[0].report[i]
		switch {
		case result.Error == "":
			result.Outcome = passed
		// A proxy without localhost NodePorts leaves the port closed. Silence or a wrong answer is a fault.
		case result.probe.Once && strings.HasSuffix(result.Error, "connection refused"):
			result.Outcome = off
		default:
			result.Outcome = failed
		}
	}
	return rows, nil
}

// OK implements report.Report.
func (m *Matrix) OK() bool {
	return len(m.Silent) == 0 && !slices.ContainsFunc(m.Rows, func(row Row) bool {
		return slices.ContainsFunc(row.Results, func(r Result) bool { return r.Outcome == failed })
	})
}

// WriteText implements report.Report.
func (m *Matrix) WriteText(t *report.Table) {
	var faults []string
	for i, row := range m.Rows {
		header, cells := []string{"NODE", "CLIENT", "FAMILY"}, []string{row.Node, row.Client, row.Family}
		for _, result := range row.Results {
			header, cells = append(header, result.Check), append(cells, result.Outcome)
			if result.Outcome == failed {
				faults = append(faults,
					fmt.Sprintf("%s %s %s %s: %s", row.Node, row.Client, row.Family, result.Check, result.Error))
			}
		}
		if i == 0 {
			t.Row(header...)
		}
		t.Row(cells...)
	}
	for _, fault := range faults {
		t.Row(fault)
	}
	writeSilences(t, m.Silent)
}
