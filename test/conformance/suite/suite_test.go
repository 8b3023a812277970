// Package suite is the [sig-network] part of Kubernetes' own end-to-end tests, as a program of its own.
package suite

import (
	"context"
	"flag"
	"fmt"
	"os"
	"testing"

	"github.com/onsi/ginkgo/v2"
	"github.com/onsi/gomega"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/kubernetes/test/e2e/framework"
	imageutils "k8s.io/kubernetes/test/utils/image"
	netutils "k8s.io/utils/net"

	_ "k8s.io/kubernetes/test/e2e/common/network"
	_ "k8s.io/kubernetes/test/e2e/framework/metrics/init"
	_ "k8s.io/kubernetes/test/e2e/network"
	_ "k8s.io/kubernetes/test/e2e/network/netpol"
)

// images are those that the specs run, by the names that images.sh knows.
var images = map[string]imageutils.ImageID{
	"agnhost": imageutils.Agnhost, "busybox": imageutils.BusyBox, "iptables": imageutils.DistrolessIptables,
	"dns": imageutils.GlibcDnsTesting, "nginx": imageutils.Nginx, "pause": imageutils.Pause,
	"regression": imageutils.RegressionIssue74839,
}

func TestMain(m *testing.M) {
	imageName := flag.String("image-name", "", "print the full name of this image, and exit")
	framework.RegisterCommonFlags(flag.CommandLine)
	framework.RegisterClusterFlags(flag.CommandLine)
	flag.Parse()
	if *imageName != "" {
		fmt.Println(imageutils.GetE2EImage(images[*imageName]))
		return
	}
	framework.AfterReadingAllFlags(&framework.TestContext)
	os.Exit(m.Run())
}

func TestSuite(t *testing.T) {
	gomega.RegisterFailHandler(framework.Fail)
	suite, reporter := framework.CreateGinkgoConfig()
	ginkgo.RunSpecs(t, "Kubernetes networking", suite, reporter)
}

var _ = ginkgo.BeforeSuite(func(ctx context.Context) {
	client, err := framework.LoadClientset()
	framework.ExpectNoError(err)
	nodes, err := client.CoreV1().Nodes().List(ctx, metav1.ListOptions{})
	framework.ExpectNoError(err)
	apiServer, err := client.CoreV1().Services(metav1.NamespaceDefault).Get(ctx, "kubernetes", metav1.GetOptions{})
	framework.ExpectNoError(err)
	framework.TestContext.CloudConfig.NumNodes, framework.TestContext.IPFamily = len(nodes.Items), "ipv4"
	if netutils.IsIPv6String(apiServer.Spec.ClusterIP) {
		framework.TestContext.IPFamily = "ipv6"
	}
	// The first process outlives all the others.
	if ginkgo.GinkgoParallelProcess() == 1 {
		life, stop := context.WithCancel(context.Background())
		ginkgo.DeferCleanup(stop)
		framework.ExpectNoError(startLoadBalancer(life, client, nodes.Items))
	}
})
